"""The 80 classes of COCO, which are what the detector knows, and the families that they fall into."""


def _listed(names: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(","))


def family(names: str) -> frozenset[str]:
    """The classes in a list with commas."""
    return frozenset(_listed(names))


# In COCO's order, which is that of a region's probabilities.
CLASSES = _listed(
    """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
    parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
    handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
    surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
    broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
    mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors,
    teddy bear, hair drier, toothbrush"""
)

ANIMALS = family("bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe")
VEHICLES = family("bicycle, car, motorcycle, airplane, bus, train, truck, boat")
FOOD = family("banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake")
SEATS = family("bench, chair, couch")
FURNITURE = SEATS | {"bed", "dining table"}
LIVING = ANIMALS | {"person"}

GROUPS = {"animal": ANIMALS, "vehicle": VEHICLES, "food": FOOD, "furniture": FURNITURE}  # which any template may name
