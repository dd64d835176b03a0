"""A tiny SigLIP with random weights, in a folder that stands in for the hub."""

import io

import sentencepiece
import torch
from transformers import SiglipConfig, SiglipModel

from support.training import COLOURS, ENGLISH

NAME = f"someone/tiny-siglip@{'0123456789' * 4}"


def write_tiny_siglip(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    sentences = [sentence.format(colour) for sentence in ENGLISH for colour in COLOURS]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=(pieces := io.BytesIO()),
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 40, "max_position_embeddings": 24, "bos_token_id": 1, "eos_token_id": 2}
    config = SiglipConfig(text_config=tower | text, vision_config=tower | {"image_size": 64, "patch_size": 16})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = SiglipModel(config)
        for weight in model.parameters():  # fresh biases and norms are all alike, and would hide a mix-up
            weight.add_(0.02 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return folder
