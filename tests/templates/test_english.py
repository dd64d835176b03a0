import pytest

from edgecap.methods.templates.english import Noun, article, listing, number, plural


@pytest.mark.parametrize(
    "forms",
    [
        "person/people", "Person/People", "delivery person/delivery people", "bus/buses", "bench/benches",
        "knife/knives", "giraffe/giraffes", "shelf/shelves", "sheep/sheep", "computer mouse/computer mice",
        "wine glass/wine glasses", "battery/batteries", "trolley/trolleys", "foreman/foremen", "human/humans",
        "TV/TVs", "tomato/tomatoes", "pair of skis/pairs of skis", "person in uniform/people in uniform",
        "teddy bear/teddy bears", "hard-hat/hard-hats",
    ],
)  # fmt: skip
def test_plurals(forms):
    one, many = forms.split("/")
    assert plural(one) == many


@pytest.mark.parametrize(
    "phrase",
    [
        "an apple", "an umbrella", "an orange bus", "a uniform", "an unidentified person", "a user", "an hourglass",
        "a horse", "an AGV", "an X-ray", "an LCD", "a TV", "a USB stick", "a Lorry", "an Operator", "an 18-wheeler",
        "a one-way sign",
    ],
)  # fmt: skip
def test_the_article_follows_the_sound(phrase):
    expected, rest = phrase.split(" ", 1)
    assert article(rest) == expected


def test_a_noun_may_overrule_the_rules():
    assert Noun("cactus", many="cacti").phrase(2, "", "two") == "two cacti"
    assert Noun("herb", article="an").phrase(1, "", "") == "an herb"
    assert Noun("herb", article="an").phrase(1, "green", "") == "a green herb"
    assert Noun("luggage", counted=False).phrase(3, "red", "three") == "red luggage"


def test_numbers_are_words_up_to_twelve():
    assert [number(count) for count in (2, 12, 13)] == ["two", "twelve", "13"]


def test_lists_have_commas_and_one_and():
    assert [listing(list("abc"[:count])) for count in range(4)] == ["", "a", "a and b", "a, b and c"]
