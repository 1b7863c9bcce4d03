"""A picture in, labels or boxes out."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakKeyDictionary

from aiohttp.web import BaseRequest

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.pacing import Bytes
from inferd.protocols.http.call import Call
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.protocols.http.sequences import sequence_in_query
from inferd.protocols.http.uploads import number_in, read_upload
from inferd.scheduling.jobs import RequestOptions
from inferd.scheduling.served import ServedModel
from inferd.server.service import Service
from inferd.tasks.vision.boxes import Framing
from inferd.tasks.vision.intake import Intake
from inferd.tasks.vision.predictions import Prediction, Wanted, predictions, report
from inferd.tasks.vision.recipe import Recipe, make_recipe

_MAX_PREDICTIONS = 10_000
#: Handing fewer to a thread takes longer than decoding them.
_QUICKLY_DECODED_ELEMENTS = 2**11

_Result = TypeVar("_Result")


class PictureRoutes:
    """The routes that take a picture. Only they change their recipes and use their threads."""

    def __init__(self, service: Service) -> None:
        self._service = service
        # Their number also bounds the memory of the pictures that are being decoded.
        self._threads = ThreadPoolExecutor(max(1, service.dispatcher.cores.topology.max_threads // 2), "picture")
        #: Each recipe is kept with all that it was made from.
        self._recipes = WeakKeyDictionary[ServedModel, tuple[object, Recipe]]()

    def add_to(self, router: Router) -> None:
        router.add("POST", "/v1/models/{name}/predict", self._predict)
        router.add("POST", "/v1/models/{name}/versions/{version}/predict", self._predict)

    def recipe(self, call: Call) -> Recipe:
        model = call.model
        sources = call.signature, model.settings.image, call.labels
        if not (known := self._recipes.get(model)) or known[0] != sources:
            known = self._recipes[model] = sources, make_recipe(model.name, *sources)
        return known[1]

    async def find(
        self, call: Call, picture: Sequence[Bytes], wanted: Wanted, options: RequestOptions
    ) -> tuple[list[Prediction], Framing]:
        if not picture:
            raise BadRequestError("expected a picture: as the body, or in a form as the file 'image'")
        call.bind(options)
        inference = None
        max_pixels = self._service.config.server.max_image_pixels
        while not inference:
            recipe = self.recipe(call)
            call.reservation.grow(recipe.intake.nbytes)
            tensor, framing = await self._off_the_loop(_to_input, picture, recipe.intake, max_pixels)
            inference = await call.infer([ChunkedTensor.of(tensor)])
        recipe = self.recipe(call)  # It has the labels of the version that has answered.
        if sum(output.size for output in inference.outputs) <= _QUICKLY_DECODED_ELEMENTS:
            return predictions(recipe, inference.outputs, framing, wanted), framing
        return await self._off_the_loop(predictions, recipe, inference.outputs, framing, wanted), framing

    async def _predict(self, request: BaseRequest, name: str, version: str | None = None) -> Response:
        with Call(self._service, name, version) as call:
            self.recipe(call)  # A model that takes no picture is refused before the body is read.
            call.check_room()
            upload = await read_upload(request, call.reservation, self._service.config.server.max_request_size)
            query = dict(request.query.items())
            values: dict[str, str | bytes] = {**upload.fields, **query}
            top = number_in(values, "top", 1, _MAX_PREDICTIONS)
            wanted = Wanted(int(top) if top else None, number_in(values, "min_confidence", 0, 1))
            options = RequestOptions(sequence_in_query(query))
            found, framing = await self.find(call, upload.picture, wanted, options)
            return json_response(report(name, call.model.version, found, framing))

    async def _off_the_loop(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _to_input(picture: Sequence[Bytes], intake: Intake, max_pixels: int) -> tuple[Array, Framing]:
    from inferd.tasks.vision.pictures import to_input  # Pillow costs memory, and many daemons never get a picture.

    return to_input(b"".join(picture), intake, max_pixels)
