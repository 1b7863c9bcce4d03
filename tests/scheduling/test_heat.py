import math

from inferd.scheduling.heat import lowest_priority_served


def test_heat_sheds_from_the_bottom_and_does_not_flap():
    lowest, seen = math.inf, []
    for celsius in (80, 81, 79, 86, 84, 82, 77, 79, None):
        seen.append(lowest := lowest_priority_served(celsius, 80, lowest))
    assert seen == [math.inf, 5, 5, 4, 4, 5, math.inf, math.inf, math.inf]
