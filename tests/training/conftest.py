import pytest


@pytest.fixture(scope="session")
def _siglip_folder(tmp_path_factory):
    from support.hub import write_tiny_siglip

    return write_tiny_siglip(tmp_path_factory.mktemp("weights") / "tiny-siglip")


@pytest.fixture
def siglip(_siglip_folder, monkeypatch):
    """The name of a tiny SigLIP, which `EDGECAP_WEIGHTS` leads to."""
    from support.hub import NAME

    monkeypatch.setenv("EDGECAP_WEIGHTS", str(_siglip_folder.parent))
    return NAME
