import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from edgecap import Captioner
from edgecap.cli import main
from edgecap.engine import load_engine
from edgecap.errors import DataError, FrameError, SettingError
from edgecap.export import build_engine
from edgecap.export.importers import read_foreign
from edgecap.search import Search
from edgecap.training import model_from_engine, train
from support import checkpoints
from support.backends import ALL, running
from support.checkpoints import FEATURES, WORD_MAP, WORDS, saved, write_ruotianluo, write_sgrvinod
from support.models import random_features
from support.parity import assert_parity
from support.training import wall_features, walls

CAT = Path(__file__).parents[2] / "docs" / "cat.jpg"
FORMATS = pytest.mark.parametrize("old", [True, False], ids=["old torch", "new torch"])


def assert_greedy(caption, vocabulary, scores_after):
    """Each word is the best allowed one by the other project's equations, and the score is theirs."""
    words = vocabulary.encode(caption.split()) + [vocabulary.end] * (not caption.truncated)
    rows = scores_after(words[:-1])
    assert caption.score == pytest.approx(rows[np.arange(len(words)), words].sum(), abs=2e-3)
    rows[:, list(Search.of(vocabulary).banned)] = rows[:4, vocabulary.end] = -np.inf
    assert rows.argmax(1).tolist() == words


@pytest.fixture
def tutorial():
    return checkpoints.sgrvinod_checkpoint()


@pytest.mark.parametrize(
    "options",
    [{}, {"use_bn": 1}, {"use_bn": 2, "logit_layers": 3}, {"use_box": 1, "caption_model": "topdown"}],
    ids=str,
)
@FORMATS
def test_ruotianluos_updown_says_what_its_equations_say(options, old, tmp_path):
    path, model = write_ruotianluo(tmp_path, old, **options)
    engine = build_engine(path, "fp32")
    assert engine.vocabulary.words[1:] == (*WORDS, "UNK")
    features = random_features(9, engine.program.features)
    caption = Captioner(engine, backend="cpu", beam=1, min_words=4).decode(features)
    assert_greedy(caption, engine.vocabulary, lambda words: checkpoints.ruotianluo_scores(model, features, words))


@FORMATS
def test_modules_pickled_on_a_gpu_without_their_source_caption_a_photo(tutorial, old, tmp_path, capsys):
    tutorial["decoder_optimizer"] = torch.optim.Adam(tutorial["decoder"].parameters())
    path = write_sgrvinod(tmp_path, tutorial, old)
    assert b"cuda:0" in path.read_bytes()
    assert main(["export", str(path), "-o", str(tmp_path / "sat.edgecap"), "--precision", "fp32"]) == 0
    assert "sgrvinod-sat" in capsys.readouterr().out
    engine, photo = load_engine(tmp_path / "sat.edgecap"), Image.open(CAT).convert("RGB")
    assert engine.encoder.spec.regions == 14 * 14
    pixels = np.asarray(photo.resize((256, 256), Image.Resampling.BILINEAR))
    captioner = Captioner(engine, backend="cpu", beam=1, min_words=4, max_words=12)
    caption = captioner.caption(np.asarray(photo))
    assert captioner.explain(photo).attention.shape[0] == len(caption.split())
    assert_greedy(caption, engine.vocabulary, lambda words: checkpoints.sgrvinod_scores(tutorial, pixels, words))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("project", ["ruotianluo", "sgrvinod"])
def test_an_imported_decoder_runs_on_every_back_end(project, backend, tutorial, tmp_path):
    """ruotianluo's is the only one whose start token is also its end."""
    if project == "sgrvinod":
        path = write_sgrvinod(tmp_path, tutorial)
    else:
        path, _ = write_ruotianluo(tmp_path, use_bn=2, logit_layers=2)
    model, features = read_foreign(path).decoder, random_features(7, FEATURES)
    search = Search.of(model.vocabulary, beam=2, min_words=3, max_words=5)
    with running(backend, build_engine(model, "fp16").program, search) as decoder:
        history = decoder.decode(features)
    assert len(history.words) > 3
    assert_parity(model, features, search, history, "fp16")


def test_a_lightning_checkpoint_needs_no_infos_file(tmp_path):
    path, model = write_ruotianluo(tmp_path)
    infos = checkpoints.ruotianluo_infos()
    inside = {f"_{name}": torch.tensor(list(pickle.dumps(infos[name])), dtype=torch.uint8) for name in ("opt", "vocab")}
    (alone := tmp_path / "alone" / "run_last.ckpt").parent.mkdir()
    alone.write_bytes(saved({"epoch": 1, "state_dict": model.state_dict() | inside}))
    assert build_engine(alone, "int8").checksum == build_engine(path, "int8").checksum


def test_modules_wrapped_for_several_gpus_and_in_half_precision_are_read(tutorial, tmp_path):
    expected = read_foreign(write_sgrvinod(tmp_path, tutorial)).decoder.state_dict()
    wrapped = tutorial | {name: nn.DataParallel(tutorial[name].half()) for name in ("encoder", "decoder")}
    found = read_foreign(write_sgrvinod(tmp_path, wrapped)).decoder.state_dict()
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


def test_an_old_opt_takes_that_projects_defaults(tmp_path):
    decoder = read_foreign(write_ruotianluo(tmp_path, old=True, caption_model="topdown")[0]).decoder
    assert (decoder.settings.norms, decoder.settings.output_layers, decoder.vocabulary.max_words) == (0, 1, 20)
    assert decoder.vocabulary.repeats


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"caption_model": "att2in2"}, "caption_model is 'att2in2'"),
        ({"norm_att_feat": 1}, "norm_att_feat"),
        ({"use_box": 1, "norm_box_feat": True}, "norm_box_feat"),
        ({"bos_idx": 101}, "bos_idx"),
        ({"words": [*WORDS, "gir@@"]}, "BPE"),
        ({"words": [*WORDS, "w0"]}, "infos_run-best.pkl.*'w0' twice"),
        ({"words": [*WORDS, "extra", "UNK"]}, "infos_run-best.pkl.* 20 words.* 19$"),
    ],
)
def test_an_unsupported_setting_or_vocabulary_is_named(options, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read_foreign(write_ruotianluo(tmp_path, **options)[0])


def test_a_photo_given_to_a_model_of_detector_features_points_to_decode(tmp_path):
    with pytest.raises(FrameError, match="`decode`"):
        Captioner(build_engine(write_ruotianluo(tmp_path)[0], "int8"), backend="cpu").caption(CAT)


def test_a_missing_file_of_words_is_named(tutorial, tmp_path):
    paths = write_sgrvinod(tmp_path, tutorial), write_ruotianluo(tmp_path)[0]
    (tmp_path / "WORDMAP_coco_5.json").unlink()
    (tmp_path / "infos_run-best.pkl").unlink()
    for path, name in zip(paths, (r"WORDMAP_coco_5\.json", r"infos_\*-best\.pkl"), strict=True):
        with pytest.raises(DataError, match=f"{name}.* is missing.*--words"):
            read_foreign(path)
        with pytest.raises(DataError, match=r"no file '.*typo'"):
            read_foreign(path, tmp_path / "typo")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(WORD_MAP | {"extra": 21}), "22 words.* 21$"),
        (json.dumps(WORD_MAP | {"w0": 2}), "each number from 0 to 20 once"),
        (json.dumps(WORD_MAP).replace("<end>", "<eos>"), "lacks <end>"),
        (json.dumps(list(WORD_MAP)), "Expected `object`"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=range(5),
)
def test_a_word_map_that_does_not_fit_is_named(text, cause, tutorial, tmp_path):
    path = write_sgrvinod(tmp_path, tutorial)
    (tmp_path / "WORDMAP_coco_5.json").write_text(text)
    with pytest.raises(DataError, match=f"WORDMAP_coco_5.json.*{cause}"):
        read_foreign(path)


def test_the_word_map_is_found_by_the_checkpoints_name_or_else_must_be_named(tutorial, tmp_path, capsys):
    path = write_sgrvinod(tmp_path, tutorial)
    (other := tmp_path / "wordmap_flickr.JSON").write_text(json.dumps(WORD_MAP).replace("w0", "cat"), "utf-8-sig")
    assert read_foreign(path).decoder.vocabulary.words[1] == "w0"
    command = ["export", str(path.rename(tmp_path / "mine.pt")), "-o", str(tmp_path / "mine.edgecap")]
    assert main(command) == 1
    assert "'WORDMAP_coco_5.json', 'wordmap_flickr.JSON'; name one with --words" in capsys.readouterr().err
    assert main([*command, "--words", str(other)]) == 0
    assert load_engine(tmp_path / "mine.edgecap").vocabulary.words[1] == "cat"


def test_each_checkpoint_of_a_training_folder_finds_its_own_infos(tmp_path):
    best, _ = write_ruotianluo(tmp_path)
    for label in ("", "-5"):
        (tmp_path / f"model{label}.pth").write_bytes(best.read_bytes())
        infos = checkpoints.ruotianluo_infos([f"first{label}", *WORDS])
        (tmp_path / f"infos_run{label}.pkl").write_bytes(pickle.dumps(infos))
    firsts = [read_foreign(tmp_path / f"model{label}.pth").decoder.vocabulary.words[1] for label in ("", "-5", "-best")]
    assert firsts == ["first", "first-5", "w0"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c["decoder"].add_module("extra", nn.Linear(2, 2)), "has the weight 'decoder.extra.bias'"),
        (lambda c: c["decoder"].attention.add_module("relu", nn.Tanh()), "'decoder.attention.relu' is a 'Tanh'"),
        (lambda c: c["decoder"].add_module("decode_step", nn.GRUCell(2, 2)), "is a 'GRUCell'"),
        (lambda c: c["decoder"].fc.bias.data.fill_(np.nan), "'decoder.fc.bias' holds NaN"),
        (lambda c: c["decoder"].add_module("init_c", nn.Linear(2, 3)), r"shape \[3, 2\], where \[12, 24\]"),
        (lambda c: c["encoder"].resnet.append(nn.GELU()), "'encoder.resnet.7' is a 'GELU'"),
        (lambda c: c["encoder"].resnet.add_module("again", c["encoder"].resnet), "over 5,000 parts"),
        (lambda c: c["encoder"].add_module("adaptive_pool", nn.AdaptiveAvgPool2d(17)), "output_size"),
        (lambda c: c.update(decoder=c["decoder"].state_dict()), "not a whole module"),
        (lambda c: c.pop("encoder"), "neither ruotianluo"),
    ],
)
def test_a_changed_model_is_refused_rather_than_misread(change, cause, tutorial, tmp_path):
    change(tutorial)
    with pytest.raises(DataError, match=cause):
        read_foreign(write_sgrvinod(tmp_path, tutorial))


def test_words_are_refused_with_a_run_folder(tmp_path):
    with pytest.raises(SettingError, match="--words"):
        build_engine(tmp_path, "int8", words="words.json")


@pytest.mark.parametrize("project", ["ruotianluo", "sgrvinod"])
def test_an_imported_engine_is_fine_tuned(project, tutorial, tmp_path):
    """This ruotianluo has no UNK, so it needs one: a rare word would otherwise be taught as the caption's end."""
    data, features = walls(tmp_path / "walls", 16), None
    if project == "sgrvinod":
        path = write_sgrvinod(tmp_path, tutorial)
    else:
        path, _ = write_ruotianluo(tmp_path, words=[*WORDS, "last"], use_bn=2, logit_layers=2)
        features = wall_features(tmp_path / "features", data.photos, FEATURES)
    build_engine(path, "int8").save(start := tmp_path / "start.edgecap")
    config = {"cross_entropy": {"epochs": 2, "rate": 0.02}, "encoder": {"views": 0}, "mixed_precision": False}
    history = train(data, tmp_path / "run", config, features=features, start=start)
    assert history[1].validation_loss < history[0].validation_loss
    tuned = model_from_engine(build_engine(tmp_path / "run", "fp32"))
    assert tuned.architecture.startswith(project) and "wall" in tuned.vocabulary.words
    assert tuned.vocabulary.words[tuned.vocabulary.unknown] == "<unk>"
