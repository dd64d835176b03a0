"""Tiny checkpoints in the layouts of other projects, and the scores that their equations give.

The modules here only hold weights. They are pickled under the name `models`, which does not exist when they are read.
"""

import argparse
import io
import json
import pickle
import sys
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WORDS = [f"w{number}" for number in range(16)] + ["café"]
FEATURES, HIDDEN, EMBEDDING, ATTENTION = 24, 12, 10, 14

_absent = ModuleType("models")
for _name in ("Encoder", "DecoderWithAttention", "Attention"):
    setattr(_absent, _name, type(_name, (nn.Module,), {"__module__": "models"}))


def holding(module=None, **layers):
    module = module or nn.Module()
    for name, layer in layers.items():
        module.add_module(name, layer)
    return module


@torch.no_grad()
def sharpened(model):
    """Weights that are large enough for each of them to matter."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 1:
            tensor.normal_(0, 1 if "embed" in name and len(tensor) > len(WORDS) else 1.6 * tensor[0].numel() ** -0.5)
        elif name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.2)
    return model.eval()


def saved(content, old=False):
    """The bytes of `torch.save`, as from a GPU. `old` is the format before PyTorch 1.6."""
    with mock.patch.dict(sys.modules, models=_absent), mock.patch("torch.serialization.location_tag") as tag:
        tag.return_value = "cuda:0"
        with mock.patch("torch.serialization.get_source_lines_and_file", return_value=(["source"], 1, "models.py")):
            torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=not old)
    return file.getvalue()


def ruotianluo_model(use_bn=0, logit_layers=1, use_box=0, **_):
    torch.manual_seed(0)
    width, words = FEATURES + 5 * use_box, len(WORDS) + 2

    def dense(inputs):
        return [nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Dropout()]

    deep = [layer for _ in range(logit_layers - 1) for layer in dense(HIDDEN)]
    model = holding(
        embed=nn.Sequential(nn.Embedding(words, EMBEDDING), nn.ReLU()),
        fc_embed=nn.Sequential(*dense(FEATURES)),
        att_embed=nn.Sequential(
            *[nn.BatchNorm1d(width)] * (use_bn > 0), *dense(width), *[nn.BatchNorm1d(HIDDEN)] * (use_bn == 2)
        ),
        logit=nn.Sequential(*deep, nn.Linear(HIDDEN, words)) if deep else nn.Linear(HIDDEN, words),
        ctx2att=nn.Linear(HIDDEN, ATTENTION),
        core=holding(
            att_lstm=nn.LSTMCell(2 * HIDDEN + EMBEDDING, HIDDEN),
            lang_lstm=nn.LSTMCell(2 * HIDDEN, HIDDEN),
            attention=holding(h2att=nn.Linear(HIDDEN, ATTENTION), alpha_net=nn.Linear(ATTENTION, 1)),
        ),
    )
    return sharpened(model)


def ruotianluo_infos(words=(*WORDS, "UNK"), **options):
    opt = argparse.Namespace(**{"caption_model": "updown", "seq_length": 16} | options)
    vocab = {str(number): word for number, word in enumerate(words, 1)}
    return {"opt": opt, "vocab": vocab, "best_val_score": np.float64(1.1), "iterators": {"train": 7}}


def write_ruotianluo(folder, old=False, words=(*WORDS, "UNK"), **options):
    """The checkpoint's path, and the model in it."""
    model = ruotianluo_model(**options)
    (folder / "infos_run-best.pkl").write_bytes(pickle.dumps(ruotianluo_infos(words, **options), 0 if old else 2))
    (path := folder / "model-best.pth").write_bytes(saved(model.state_dict(), old))
    return path, model


@torch.no_grad()
def ruotianluo_scores(model, features, words):
    """The log-probabilities, [len(words) + 1, vocabulary], after the start and after each of `words`."""
    features, core = torch.from_numpy(features), model.core
    regions, mean = model.att_embed(features), model.fc_embed(features[:, :FEATURES].mean(0))
    looking = speaking = (torch.zeros(HIDDEN), torch.zeros(HIDDEN))
    rows = []
    for word in (0, *words):
        looking = core.att_lstm(torch.cat([speaking[0], mean, model.embed(torch.tensor(word))]), looking)
        shares = core.attention.alpha_net((model.ctx2att(regions) + core.attention.h2att(looking[0])).tanh()).softmax(0)
        speaking = core.lang_lstm(torch.cat([(shares * regions).sum(0), looking[0]]), speaking)
        rows.append(model.logit(speaking[0]).log_softmax(0))
    return torch.stack(rows).numpy()


WORD_MAP = {word: number for number, word in enumerate([*WORDS, "<unk>", "<start>", "<end>"], 1)} | {"<pad>": 0}


def sgrvinod_checkpoint():
    """Its ResNet is torchvision's in small, with both kinds of block."""
    from torchvision.models.resnet import BasicBlock, Bottleneck

    def shortcut(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    torch.manual_seed(0)
    stem = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    stages = (
        nn.Sequential(BasicBlock(4, 4, 2, shortcut(4, 4))),
        nn.Sequential(Bottleneck(4, 2, 2, shortcut(4, 8)), Bottleneck(8, 2)),
        nn.Sequential(Bottleneck(8, FEATURES // 4, 2, shortcut(8, FEATURES))),
    )
    encoder = holding(_absent.Encoder(), resnet=nn.Sequential(*stem, *stages), adaptive_pool=nn.AdaptiveAvgPool2d(14))
    decoder = holding(
        _absent.DecoderWithAttention(),
        attention=holding(
            _absent.Attention(),
            encoder_att=nn.Linear(FEATURES, ATTENTION),
            decoder_att=nn.Linear(HIDDEN, ATTENTION),
            full_att=nn.Linear(ATTENTION, 1),
            relu=nn.ReLU(),
        ),
        embedding=nn.Embedding(len(WORD_MAP), EMBEDDING),
        dropout=nn.Dropout(),
        decode_step=nn.LSTMCell(EMBEDDING + FEATURES, HIDDEN),
        init_h=nn.Linear(FEATURES, HIDDEN),
        init_c=nn.Linear(FEATURES, HIDDEN),
        f_beta=nn.Linear(HIDDEN, FEATURES),
        sigmoid=nn.Sigmoid(),
        fc=nn.Linear(HIDDEN, len(WORD_MAP)),
    )
    sharpened(encoder), sharpened(decoder)
    encoder.resnet[1].weight.data /= 8  # or the regions would saturate the decoder
    return {"epoch": 3, "encoder": encoder, "decoder": decoder, "encoder_optimizer": None}


def write_sgrvinod(folder, checkpoint, old=False):
    (folder / "WORDMAP_coco_5.json").write_text(json.dumps(WORD_MAP))
    (path := folder / "BEST_checkpoint_coco_5.pth.tar").write_bytes(saved(checkpoint, old))
    return path


@torch.no_grad()
def sgrvinod_scores(checkpoint, pixels, words):
    """As `ruotianluo_scores`, for uint8 [256, 256, 3]."""
    photo = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    cells = checkpoint["encoder"].resnet(photo.permute(2, 0, 1)[None])[0]
    regions, model = functional.adaptive_avg_pool2d(cells, 14).flatten(1).T, checkpoint["decoder"]
    state, look = (model.init_h(regions.mean(0)), model.init_c(regions.mean(0))), model.attention
    rows = []
    for word in (WORD_MAP["<start>"], *words):
        shares = look.full_att((look.encoder_att(regions) + look.decoder_att(state[0])).relu()).softmax(0)
        context = model.f_beta(state[0]).sigmoid() * (shares * regions).sum(0)
        state = model.decode_step(torch.cat([model.embedding(torch.tensor(word)), context]), state)
        rows.append(model.fc(state[0]).log_softmax(0))
    return torch.stack(rows).numpy()
