"""`edgecap info`."""

import argparse
import json
from typing import Any

import msgspec

import edgecap
from edgecap.captioner import Captioner
from edgecap.engine import DEFAULT_ENGINE, AnyEngine, MethodEngine, engine_path, load_any_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="ENGINE", help="the same as --engine")
    parser.add_argument("--engine", default=DEFAULT_ENGINE, help="an engine file or name (default: %(default)s)")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="which GPU to try (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    facts = _facts(arguments.name or arguments.engine, arguments.device)
    print(json.dumps(facts) if arguments.json else "\n".join(_lines(facts)))
    return 0


def _facts(name: str, device: int) -> dict[str, Any]:
    engine, path = load_any_engine(name), engine_path(name)
    spec = engine.encoder and engine.encoder.spec
    return {
        "edgecap": edgecap.__version__,
        "engine": str(path),
        "bytes": path.stat().st_size,
        "checksum": engine.checksum,
        **_model(engine),
        "encoder": spec and {"name": spec.name, "side": spec.preprocessing.side, "regions": spec.regions},
        "encoder_weights": spec and (f"{spec.hub.repository}@{spec.hub.revision}" if spec.hub else "in the engine"),
        "unclear": engine.unclear,
        **msgspec.to_builtins(engine.card),
        "code_licence": "Apache-2.0, which does not cover the weights: their terms are above",
        **_running(engine, device),
    }


def _running(engine: AnyEngine, device: int) -> dict[str, Any]:
    """Nothing is downloaded for this: people read the terms to decide whether to."""
    if engine.encoder and engine.encoder.spec.hub and not engine.encoder.spec.hub.is_here():
        return {"backend": "not tried, since the encoder's weights come with the first caption", "passed_over": {}}
    with Captioner(engine, device=device, build=False) as captioner:
        return {
            "backend": captioner.backend,
            "decoder_runs_on": captioner.decoder_description,
            "encoder_runs_on": captioner.encoder_description,
            "passed_over": captioner.passed_over,
        }


def _model(engine: AnyEngine) -> dict[str, Any]:
    if isinstance(engine, MethodEngine):
        return {"architecture": engine.method.name, "settings": engine.method.summary()}
    return {
        "architecture": engine.architecture,
        "settings": engine.settings,
        "precision": engine.precision,
        "words": len(engine.vocabulary),
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    rows = [(key.replace("_", " "), _text(value)) for key, value in facts.items() if key != "passed_over"]
    rows += [(f"not {name}", _text(why)) for name, why in facts["passed_over"].items()]
    width = max(len(label) for label, _ in rows)
    return [f"{label:<{width}}  {text}" for label, text in rows]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = ", ".join(f"{key} {each}" for key, each in value.items() if each is not None)
    text = f"{value:,}" if isinstance(value, int) else str(value or "none")
    return "".join(character if character.isprintable() else " " for character in text)  # a card is anyone's text
