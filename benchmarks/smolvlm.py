"""SmolVLM-256M as a captioner, for `captioners.py`. Run alone, it tries prompts on a few training photos.

python benchmarks/smolvlm.py DATASET
"""

import argparse
from typing import Any, NamedTuple

from edgecap.frames import Frame, read_frame
from edgecap.training.datasets import load_dataset
from edgecap.training.metrics import score

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_TOKENS = 32


class Prompt(NamedTuple):
    question: str
    opening: str = ""  # the answer's first word, given to the model


PROMPTS = [
    Prompt("Provide a one-sentence caption for the provided image."),
    Prompt("Provide a one-sentence caption for the provided image.", "A"),
    Prompt("Write a short COCO-style caption for this photo."),
    Prompt("Describe this photo briefly, in about ten words.", "A"),
]
CHOSEN = PROMPTS[1]


class SmolVlm:
    """Greedy, in bfloat16, through transformers. It stops at the end of its first sentence.

    With `splitting`, the model's default, it sees a 640x480 frame as 13 tiles of 512x512. Without, as one.
    """

    def __init__(self, threads: int, splitting: bool = False) -> None:
        import torch
        from transformers import AttentionInterface, AutoModelForImageTextToText, AutoProcessor

        from edgecap.training.workers import keep_freed_memory

        keep_freed_memory()
        torch.set_num_threads(threads)
        AttentionInterface.register("by_head", _attend_by_head)
        self._processor = AutoProcessor.from_pretrained(MODEL)
        self._model = AutoModelForImageTextToText.from_pretrained(
            MODEL, dtype=torch.bfloat16, attn_implementation={"vision_config": "by_head", "text_config": "sdpa"}
        )
        # The patches come out transposed, and every layer would copy them again.
        self._model.model.vision_model.embeddings.register_forward_hook(lambda _, __, patches: patches.contiguous())
        self._tiling = {} if splitting else {"do_image_splitting": False, "size": {"longest_edge": 512}}
        self._stops = [self._model.generation_config.eos_token_id, self._processor.tokenizer.convert_tokens_to_ids(".")]

    def caption(self, frame: Frame, prompt: Prompt = CHOSEN) -> str:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt.question}]}
        text = f"{self._processor.apply_chat_template([turn], add_generation_prompt=True)} {prompt.opening}".rstrip()
        inputs = self._processor(text=text, images=[read_frame(frame)], return_tensors="pt", **self._tiling)
        (tokens,) = self._model.generate(**inputs, max_new_tokens=MOST_TOKENS, eos_token_id=self._stops)
        answer = self._processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return " ".join((prompt.opening + answer).split())


def _attend_by_head(_: Any, queries: Any, keys: Any, values: Any, __: None, scaling: float, **___: Any) -> Any:
    """The vision tower's attention, which has no mask. On a Zen 5, PyTorch's fused one takes over twice as long."""
    import torch

    heads = (each.flatten(0, 1).contiguous() for each in (queries * scaling, keys, values))  # [heads, patches, width]
    attended = torch.stack([(query @ key.T).softmax(-1) @ value for query, key, value in zip(*heads, strict=True)])
    return attended.view(queries.shape).transpose(1, 2), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="a file of captions, or its folder")
    parser.add_argument("--photos", type=int, default=12, help="those with the most captions (default: 12)")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    training = load_dataset(arguments.dataset).split("train")
    photos = sorted(training, key=lambda photo: -len(photo.captions))[: arguments.photos]
    model = SmolVlm(arguments.threads)
    for prompt in PROMPTS:
        captions = [model.caption(photo.path, prompt) for photo in photos]
        cider = score(captions, [photo.captions for photo in photos])["CIDEr"]
        print(f"CIDEr {cider:.1f} for {prompt}", *captions, sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
