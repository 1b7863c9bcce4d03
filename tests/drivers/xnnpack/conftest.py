import pytest

from inferd_xnnpack.runtime import native


@pytest.fixture(scope="module", params=native.VARIANTS)
def each_build(request):
    """Runs a module's tests on each build of our own kernels that this processor can run."""
    if not native.open_variant("base").can_run(request.param.encode()):
        pytest.skip("this processor cannot run that build")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "VARIANTS", (request.param,))
        native.native.cache_clear()
        yield
    native.native.cache_clear()
