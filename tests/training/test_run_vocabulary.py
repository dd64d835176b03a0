from edgecap.export import build_engine
from edgecap.training import train
from support.training import COLOURS, tiny, wall_features, walls


def test_export_keeps_the_runs_own_words_after_the_data_set_is_rebuilt_with_others(tmp_path):
    regions = wall_features(tmp_path / "regions", walls(tmp_path).photos)
    settings = {name: value for name, value in tiny().items() if name != "encoder"}
    train(tmp_path / "dataset.json", tmp_path / "run", settings, features=regions)
    before = build_engine(tmp_path / "run", "fp32")
    walls(tmp_path, sentences=("un mur {}",), names=("rouge", "vert", "bleu", "jaune"))
    after = build_engine(tmp_path / "run", "fp32")
    assert after.checksum == before.checksum and set(COLOURS) < set(after.vocabulary.words)
