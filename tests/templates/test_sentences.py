import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgecap.methods import Rules
from edgecap.methods.templates import Templates
from edgecap.methods.templates.classes import CLASSES
from edgecap.methods.templates.detections import PROBABILITIES
from edgecap.methods.templates.file import shipped_sets
from support.detections import candidates, features_of, row, said

BUS = "bus", (20, 20, 80, 80)
RIDER, HORSE = ("person", (45, 10, 58, 60)), ("horse", (20, 35, 80, 90))
BED, SLEEPER = ("bed", (10, 40, 90, 85)), ("person", (20, 42, 75, 65))
TRUCK, WALKER = ("truck", (30, 30, 90, 90)), ("person", (15, 45, 25, 90))
KITCHEN = ("oven", (0, 40, 40, 90)), ("sink", (70, 10, 90, 20)), ("bottle", (50, 0, 53, 10))
COLOURED = {"template": [{"text": "{subject}"}], "coloured": ["bus", "cat"]}


def painted(colour, around=(60, 140, 60)):
    pixels = np.full((200, 200, 3), around, np.uint8)
    pixels[40:160, 40:160] = colour
    return pixels


@pytest.mark.parametrize(
    ("style", "things", "expected"),
    [
        ("general", [RIDER, HORSE], "a person riding a horse"),
        ("general", row("zebra", 2), "two zebras"),
        ("general", row("sheep", 6), "a group of sheep"),
        ("general", row("donut", 6), "several donuts"),
        ("general", row("broccoli", 3), "broccoli"),
        ("general", [("elephant", (10, 10, 70, 90)), ("elephant", (90, 10, 95, 15))], "an elephant"),
        ("general", KITCHEN, "a kitchen with an oven, a sink and a bottle"),
        ("general", [*row("person", 8), ("cell phone", (4, 45, 6, 48))], "a group of people with a cell phone"),
        ("general", [], "nothing to describe"),
        ("factory", [TRUCK, WALKER], "a worker is close to a vehicle on the left"),
        ("factory", row("person", 14), "14 workers are in view"),
        ("factory", [("suitcase", (70, 70, 80, 90))], "a bag is unattended on the right, and no worker is seen"),
        ("factory", [TRUCK, ("car", (0, 0, 20, 10))], "no worker is seen; two vehicles in view"),
        ("ward", [BED, SLEEPER], "a person is in bed"),
        ("ward", [BED, ("person", (40, 10, 60, 98))], "a person is near a bed"),
        ("ward", [BED], "no one is seen in or near the bed"),
        ("home", [("cat", (40, 45, 60, 65)), ("couch", (10, 30, 90, 90))], "a cat is on a sofa"),
        ("home", KITCHEN, "no one is seen in the kitchen"),
    ],
)
def test_the_shipped_sets_describe_their_scenes(style, things, expected):
    assert said(style, *things) == expected


def test_only_those_in_the_relation_are_counted():
    riders = [
        (label, (x + box[0] / 4, box[1], x + box[2] / 4, box[3])) for x in (0, 30) for label, box in (RIDER, HORSE)
    ]
    template = {"text": "{subject} {rides|ride} {object}", "relation": "riding"}
    assert said(template, *riders, ("person", (90, 40, 95, 90))) == "two people ride horses"


def test_absence_is_not_claimed_of_what_was_half_seen():
    assert said("ward", BED, (*SLEEPER, 0.6)) == "nothing to report"
    assert candidates("ward", BED, (*SLEEPER, 0.3))[0].confidence == pytest.approx(0.99 * 0.7)


def test_absence_of_a_group_is_not_claimed_of_what_is_half_one_member_and_half_another():
    van = features_of(("car", BUS[1], 0.45))
    van[0, PROBABILITIES[CLASSES.index("truck")]] = 0.45
    method = Templates({"template": [{"text": "the bay is free", "without": "vehicle"}]}, {}, van.shape[1])
    assert method.describe(van, None, Rules())[0].sentence == "nothing to report"


def test_at_least_counts_the_subjects():
    template = {"text": "crowded: {count} {name}", "subject": "person", "at_least": 3}
    assert [said(template, *row("person", count)) for count in (2, 3)] == ["nothing to report", "crowded: 3 people"]


def test_an_object_without_a_relation_only_has_to_be_in_view():
    template = {"text": "{subject} and {object}", "subject": "sink", "object": "oven"}
    assert said(template, *KITCHEN) == "a sink and an oven"
    assert said(template, *KITCHEN[1:]) == "nothing to report"


def test_a_class_name_wins_over_its_group_and_new_names_can_be_subjects():
    names = {"bus": "coach", "vehicle": "unit"}
    style = {"names": names, "template": [{"text": "{everything}", "subject": "unit"}]}
    assert said(style, BUS, ("car", (0, 0, 9, 9)), ("boat", (90, 0, 99, 9))) == "two units and a coach"


def test_templates_may_be_in_another_language():
    style = {"names": {"person": {"one": "工人", "many": "工人"}}, "template": [{"text": "画面中有{count}名{name}"}]}
    assert said(style, *row("person", 3)) == "画面中有3名工人"


@pytest.mark.parametrize(
    ("colour", "expected"),
    [
        ((200, 20, 20), "a red bus"),
        ((250, 130, 10), "an orange bus"),
        ((240, 220, 30), "a yellow bus"),
        ((20, 60, 200), "a blue bus"),
        ((240, 240, 240), "a white bus"),
        ((15, 15, 15), "a black bus"),
        ((60, 140, 60), "a bus"),  # as all around it
        ((150, 160, 190), "a bus"),  # between names
    ],
)
def test_a_colour_is_named_only_when_it_is_plain(colour, expected):
    assert said(COLOURED, BUS, pixels=painted(colour)) == expected


def test_no_colour_without_pixels_from_a_monochrome_camera_or_behind_something():
    assert said(COLOURED, BUS) == "a bus"
    assert said(COLOURED, BUS, pixels=painted(240, around=90)) == "a bus"
    assert said(COLOURED, BUS, ("umbrella", (30, 30, 70, 70)), pixels=painted((200, 20, 20))) == "a bus"


def test_an_animal_has_only_a_coats_colours_and_a_person_none():
    assert said(COLOURED, ("cat", BUS[1]), pixels=painted((110, 70, 30))) == "a brown cat"
    assert said(COLOURED, ("cat", BUS[1]), pixels=painted((20, 60, 200))) == "a cat"
    assert said({"text": "a[ {colour}] {name}"}, ("person", BUS[1]), pixels=painted((15, 15, 15))) == "a person"


def test_a_written_article_follows_the_slot_after_it():
    assert said({"text": "A {colour} {name} in zone A {where}"}, BUS, pixels=painted((250, 130, 10))) == (
        "An orange bus in zone A in the middle"
    )
    assert said({"text": "there is a[ {colour}] {name}"}, ("oven", BUS[1])) == "there is an oven"


@pytest.mark.parametrize(
    ("text", "name", "article", "expected"),
    [
        ("there is a {name}", "herb", "an", "there is an herb"),
        ("vejo a {name}", "empilhadeira", "a", "vejo a empilhadeira"),
        ("veo a {name}", "Ana", "la", "veo a Ana"),
    ],
)
def test_a_names_own_article_wins_over_the_rules_of_english(text, name, article, expected):
    assert said({"names": {"bus": {"one": name, "article": article}}, "template": [{"text": text}]}, BUS) == expected


def test_names_and_escaped_signs_stay_text():
    style = {"names": {"bus": "{count} \\1 %s"}, "template": [{"text": "[[{{{name}}}]]"}]}
    assert said(style, BUS) == "[{{count} \\1 %s}]"


def test_later_templates_are_the_alternatives():
    found = candidates("general", RIDER, HORSE, rules=Rules(most=2))
    assert [each.sentence for each in found] == ["a person riding a horse", "a horse and a person"]
    assert found[0].confidence == pytest.approx(0.99**2) == math.exp(found[0].score)


def test_banned_things_and_colours_go_unmentioned():
    assert said("general", *KITCHEN, rules=Rules(banned=frozenset(["sink"]))) == "a kitchen with an oven and a bottle"
    assert said(COLOURED, BUS, pixels=painted((200, 20, 20)), rules=Rules(banned=frozenset(["red"]))) == "a bus"


def test_a_long_sentence_loses_its_lesser_parts():
    assert said("general", *KITCHEN, rules=Rules(max_words=8)) == "a kitchen with an oven and a sink"
    assert said("general", *KITCHEN, rules=Rules(max_words=2)) == "an oven"
    assert candidates("general", *KITCHEN, rules=Rules(max_words=1)) == []


edges = st.integers(-10, 110)
scenes = st.lists(st.tuples(st.sampled_from(CLASSES), st.tuples(*[edges] * 4), st.floats(0.6, 1)), max_size=30)


@pytest.mark.parametrize("style", shipped_sets())
@given(scenes)
def test_any_scene_gets_a_clean_sentence(style, things):
    found = candidates(style, *things, pixels=painted((200, 20, 20)))
    assert found
    for sentence, score, confidence in found:
        assert sentence == " ".join(sentence.split()) and not set(sentence) & set("{}[]|") and " ," not in sentence
        assert -math.inf < score <= 0 <= confidence <= 1
