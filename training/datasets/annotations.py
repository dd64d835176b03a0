"""Data sets in one JSON object: Karpathy's splits, and COCO's annotations."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Raw, Struct

from edgecap.errors import DataError
from edgecap.training.datasets.documents import parse_json, read_text
from edgecap.training.datasets.entries import Entry, split_named

_NO_TOKENS = Raw(b"[]")


class _Sentence(Struct, gc=False):
    raw: str | None = None
    tokens: Raw = _NO_TOKENS  # parsed only without `raw`: as strings, COCO's take hundreds of MB


class _Image(Struct, gc=False):
    """Karpathy's fields, then COCO's."""

    filename: str = ""
    filepath: str | None = None
    cocoid: int | str | None = None
    imgid: int | str | None = None
    sentences: tuple[_Sentence | str, ...] = ()
    split: str | None = None
    model_labelled: bool = False  # ours
    file_name: str = ""
    id: int | str | None = None


class _Annotation(Struct, gc=False):
    image_id: int | str
    caption: str


class _Document(Struct):
    images: list[_Image]
    annotations: list[_Annotation] | None = None
    dataset: str | None = None
    terms: str = ""  # ours


def read_annotations(path: Path) -> tuple[str | None, str, Iterator[Entry]]:
    """The data set's name and terms, if it gives them, and its entries."""
    document = parse_json(read_text(path), _Document, str(path), "a data set in Karpathy's or COCO's format")
    return document.dataset, document.terms, _entries(document, path)


def _entries(document: _Document, path: Path) -> Iterator[Entry]:
    annotated: dict[str, list[str]] = {str(image.id): [] for image in document.images if image.id is not None}
    for number, annotation in enumerate(document.annotations or ()):
        if str(annotation.image_id) not in annotated:
            raise DataError(f"{path}, annotations[{number}]: no image has the id {annotation.image_id!r}")
        annotated[str(annotation.image_id)].append(annotation.caption)
    seen: set[str] = set()
    for number, image in enumerate(document.images):
        where = f"{path}, images[{number}]"
        if document.annotations and str(image.id) in seen:
            raise DataError(f"{where}: an earlier image has the id {image.id!r} too")
        seen.add(str(image.id))
        if not (file := image.filename or image.file_name):
            raise DataError(f"{where} has no `filename` or `file_name`")
        yield Entry(
            where,
            f"{image.filepath}/{file}" if image.filepath else file,
            [*(_text(sentence, where) for sentence in image.sentences), *annotated.get(str(image.id), ())],
            next((given for given in (image.cocoid, image.id, image.imgid) if given is not None), None),
            split_named(image.split, where),
            image.model_labelled,
        )


def _text(sentence: _Sentence | str, where: str) -> str:
    if isinstance(sentence, str):
        return sentence
    return sentence.raw or " ".join(parse_json(bytes(sentence.tokens).decode(), list[str], where, "a list of tokens"))
