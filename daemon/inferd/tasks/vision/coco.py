"""What is known of COCO's classes, on which most published detectors are trained."""

from collections.abc import Sequence

#: The paper lists 91. The last is in no picture, so TensorFlow's models have 90, of which 80 are used.
CLASSES = 90
_USED_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_NAMES = _USED_NAMES.split(",")


def is_name(name: str) -> bool:
    return name.lower() in _NAMES


def is_first(name: str) -> bool:
    return name.lower() == _NAMES[0]


def begins(names: Sequence[str]) -> bool:
    """Tells whether a list begins as COCO's does."""
    return [name.lower() for name in names[:2]] == _NAMES[:2]


def lacks_gaps(names: Sequence[str]) -> bool:
    """Tells whether a list is COCO's with only the classes that are used."""
    return begins(names) and len(names) == len(_NAMES)
