"""From a request's address to a version and a method."""

from collections import Counter

import pytest

from inferd.config import ModelSettings
from inferd.config.schema import Latest
from inferd.errors import NotFoundError, UnavailableError
from support.repository import Repository
from support.simulation import simulated


async def serving(root, numbers, *settings):
    repository = Repository(root, *settings)
    for number in numbers:
        await repository.serve(number)
    return repository


def draws(repository, count, number=None):
    return [repository.router.draw("m", number).version.number for _ in range(count)]


def homes(repository, sequences):
    return [repository.router.draw("m", None, sequence).version.number for sequence in sequences]


@simulated
async def test_an_address_may_name_a_method_unless_it_is_a_model_s_whole_name(tmp_path):
    repository = Repository(tmp_path)
    await repository.serve(1, "m", methods=("encode", "forward", "decode"))
    await repository.serve(1, "m:decode", methods=("first", "second"))
    expected = {
        "m": ("m", "forward"),
        "m:encode": ("m", "encode"),
        "m:decode": ("m:decode", "first"),
        "m:decode:second": ("m:decode", "second"),
    }
    for resolve in (repository.router.find, repository.router.draw):
        routes = {address: resolve(address) for address in expected}
        assert {address: (version.name, method) for address, (version, method) in routes.items()} == expected


@pytest.mark.parametrize(
    ("address", "number", "error", "text"),
    [
        ("other", None, NotFoundError, "unknown model 'other'"),
        ("m", "9", NotFoundError, "unknown model 'm', version 9"),
        ("m", "two", NotFoundError, "unknown model 'm', version two"),
        ("m:other", None, NotFoundError, "the model has no method 'other', only forward"),
        ("m", "1", NotFoundError, "model 'm' is unavailable: superseded by version 3"),
        ("m", "3", UnavailableError, "model 'm' is still loading"),
        ("m", "4", UnavailableError, "model 'm' is unavailable: it is broken"),
        ("broken", None, UnavailableError, "model 'broken' is unavailable: it is broken"),
        ("out", None, NotFoundError, "model 'out' is unavailable: unloaded"),
    ],
)
@simulated
async def test_only_what_may_serve_later_is_unavailable_and_the_rest_is_not_found(
    tmp_path, address, number, error, text
):
    repository = await serving(tmp_path, [1, 2])
    await repository.add(3)
    await repository.record(await repository.add(4), refusal="it is broken")
    await repository.record(await repository.add(1, "broken"), refusal="it is broken")
    await repository.add(1, "out")
    repository.catalog.set_unloaded("out", True)
    with pytest.raises(error) as raised:
        repository.router.draw(address, number)
    assert str(raised.value) == text


@simulated
async def test_without_a_split_the_highest_version_answers_unless_another_is_named(tmp_path):
    repository = await serving(tmp_path, [2, 10, 9], "defaults.versions=all")
    assert (draws(repository, 3), draws(repository, 3, "2")) == ([10] * 3, [2] * 3)
    assert repository.router.find("m").version.number == 10


@pytest.mark.parametrize("clients", [1, 2, 3, 4, 5, 10])
@simulated
async def test_each_of_the_clients_that_take_turns_sees_the_split_s_proportions(tmp_path, clients):
    repository = await serving(tmp_path, [1, 2, 3], "models.m.traffic={1 = 7, 2 = 2, 3 = 1}")
    numbers = draws(repository, 200 * clients)
    for client in range(clients):
        assert Counter(numbers[client::clients]) == pytest.approx({1: 140, 2: 40, 3: 20}, abs=4)


@simulated
async def test_metadata_comes_from_the_version_with_the_most_traffic(tmp_path):
    repository = await serving(tmp_path, [1, 2, 3], "models.m.traffic={1 = 4, 2 = 4, 3 = 1}")
    assert repository.router.find("m").version.number == 2


@simulated
async def test_a_version_of_weight_zero_answers_only_those_that_name_it(tmp_path):
    repository = await serving(tmp_path, [1, 2], "models.m.traffic={1 = 1, 2 = 0}")
    assert {*draws(repository, 50), *homes(repository, range(50))} == {1}
    assert draws(repository, 1, "2") == [2]


@simulated
async def test_the_share_of_a_missing_version_goes_to_the_others_in_proportion(tmp_path):
    repository = await serving(tmp_path, [1, 3], "models.m.traffic={1 = 3, 2 = 96, 3 = 1}")
    assert Counter(draws(repository, 200)) == pytest.approx({1: 150, 3: 50}, abs=2)


@simulated
async def test_a_sequence_always_draws_the_same_version_and_a_rollout_moves_none_back(tmp_path):
    repository = await serving(tmp_path, [1, 2], "models.m.traffic={1 = 80, 2 = 20}")
    sequences = [*range(500), *(f"camera {number}" for number in range(500))]
    before = homes(repository, sequences)
    assert homes(repository, reversed(sequences)) == before[::-1]
    repository.reload("models.m.traffic={1 = 50, 2 = 50}")
    moves = Counter(zip(before, homes(repository, sequences), strict=True))
    # The bound is three standard deviations of a fair draw.
    assert moves == pytest.approx({(1, 1): 500, (1, 2): 300, (2, 2): 200}, abs=48)


@pytest.mark.parametrize(
    ("versions", "traffic", "policy"),
    [
        ("latest", None, "latest"),
        (Latest(2), {}, Latest(2)),
        ("latest", {"10": 1, "9": 0}, (9, 10)),
        (Latest(2), {"1": 1}, (1,)),
        ((3, 1), {"1": 1, "2": 1}, (1, 2, 3)),
        ("all", {"1": 1}, "all"),
    ],
)
def test_the_versions_of_a_split_replace_the_latest_and_join_those_that_are_listed(versions, traffic, policy):
    assert ModelSettings(versions=versions, traffic=traffic).version_policy == policy
