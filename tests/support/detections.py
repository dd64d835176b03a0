"""A detector's features, written by hand."""

import numpy as np

from edgecap.methods import Rules
from edgecap.methods.templates import Templates
from edgecap.methods.templates.classes import CLASSES
from edgecap.methods.templates.detections import BOX, PROBABILITIES
from edgecap.methods.templates.file import read_templates

WIDTH = 352


def features_of(*things):
    """Each thing is a class, its box in hundredths of the frame, and perhaps its probability."""
    features = np.zeros((100, WIDTH), np.float32)
    for region, (label, box, *probability) in zip(features, things, strict=False):
        region[BOX] = np.array(box) / 100
        region[PROBABILITIES[CLASSES.index(label)]] = probability[0] if probability else 0.99
    return features


def row(label, count, top=40):
    """Equal things, side by side."""
    return [(label, (100 * n / count, top, 100 * (n + 0.9) / count, top + 20)) for n in range(count)]


def candidates(style, *things, pixels=None, rules=None):
    """`style` is a shipped set's name, a file's tables, or one template's table."""
    tables = read_templates(style) if isinstance(style, str) else {"template": [style]} if "text" in style else style
    return Templates(tables, {}, WIDTH).describe(features_of(*things), pixels, rules or Rules())


def said(style, *things, **options):
    return candidates(style, *things, **options)[0].sentence
