import pytest

from edgecap.methods.templates.detections import detect
from edgecap.methods.templates.relations import relations
from support.detections import features_of

STANDING = "person", (40, 20, 60, 90)
BED = "bed", (10, 40, 90, 85)
TABLE = "dining table", (10, 60, 90, 100)


def relation(*things, stretch=1.0):
    squashed = [(label, (box[0] * stretch, box[1], box[2] * stretch, box[3])) for label, box in things]
    scene = detect(features_of(*squashed), 0.5)
    return next(iter(relations(scene[0], scene[1], scene)), None)


@pytest.mark.parametrize("stretch", [1.0, 0.3])
@pytest.mark.parametrize(
    ("expected", "things"),
    [
        ("riding", [("person", (45, 10, 58, 60)), ("horse", (20, 35, 80, 90))]),
        ("in front of", [("person", (45, 25, 58, 98)), ("horse", (20, 35, 80, 90))]),
        ("next to", [("person", (5, 25, 18, 90)), ("horse", (20, 35, 80, 90))]),
        ("near", [("horse", (20, 35, 80, 90)), ("person", (45, 10, 58, 60))]),
        ("riding", [STANDING, ("skateboard", (35, 86, 65, 94))]),
        ("holding", [STANDING, ("surfboard", (30, 45, 75, 60))]),
        ("holding", [STANDING, ("tennis racket", (59, 25, 70, 40))]),
        ("holding", [STANDING, ("umbrella", (30, 5, 70, 25))]),
        ("holding", [STANDING, ("cup", (48, 60, 54, 68))]),
        ("near", [STANDING, ("cup", (48, 60, 54, 68)), TABLE]),
        ("near", [STANDING, ("cup", (55, 60, 60, 68)), ("person", (50, 20, 68, 90))]),
        ("near", [("person", (40, 20, 60, 90)), ("surfboard", (30, 75, 90, 100))]),
        ("wearing", [STANDING, ("tie", (48, 35, 52, 50))]),
        ("on", [("person", (20, 42, 75, 65)), BED]),
        ("in front of", [("person", (40, 10, 60, 98)), BED]),
        ("on", [("person", (40, 35, 60, 90)), ("bench", (20, 50, 80, 90))]),
        ("on", [("cat", (40, 45, 60, 65)), ("couch", (10, 30, 90, 90))]),
        ("at", [("person", (40, 20, 60, 65)), TABLE]),
        ("in", [("apple", (40, 40, 50, 50)), ("bowl", (30, 35, 70, 65))]),
        ("in", [("person", (40, 35, 48, 50)), ("truck", (20, 30, 80, 90))]),
        ("near", [("person", (40, 45, 48, 90)), ("truck", (20, 30, 80, 90))]),
        ("above", [("clock", (45, 10, 55, 25)), BED]),
        (None, [("person", (45, 5, 50, 20)), ("truck", (20, 40, 80, 95))]),
        (None, [("dog", (0, 70, 10, 90)), ("cat", (85, 70, 95, 90))]),
    ],
)
def test_a_relation_needs_its_geometry_however_the_frame_was_squashed(expected, things, stretch):
    assert relation(*things, stretch=stretch) == expected


def test_two_boxes_of_one_thing_count_once():
    things = ("dog", (10, 10, 50, 50), 0.92), ("cat", (11, 10, 50, 51), 0.97), ("cat", (10, 11, 51, 50), 0.95)
    (thing,) = detect(features_of(*things), 0.9)
    assert (thing.label, thing.probability) == ("cat", pytest.approx(0.97))


def test_different_things_may_share_a_box():
    assert len(detect(features_of(("person", (10, 10, 90, 90)), ("bed", (10, 10, 90, 90))), 0.9)) == 2


def test_a_box_without_area_in_the_frame_is_dropped():
    assert detect(features_of(("cat", (110, 10, 130, 50)), ("dog", (50, 50, 40, 40))), 0.9) == []
