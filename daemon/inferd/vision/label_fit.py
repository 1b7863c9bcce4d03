"""Whether labels can name a model's classes, told from its signature alone."""

from inferd.config.schema import ImageSettings
from inferd.errors import SetupError
from inferd.graph.model import Port, Signature
from inferd.labels import Labels, OutputLabels
from inferd.vision.recipe import detector_label_misfit, finds_boxes, takes_pictures, vector_length


def label_misfit(signature: Signature, settings: ImageSettings, labels: OutputLabels) -> str | None:
    """Says why the labels cannot name the model's classes. None means that they fit, or that it cannot be known."""
    try:
        for each in labels.values():
            each.check()
    except SetupError as error:
        return str(error)
    if takes_pictures(signature) and finds_boxes(signature, settings):
        return detector_label_misfit(signature, settings, labels)

    for output, each in labels.items():
        if output is None:
            ports = [port for port in signature.outputs if port.name not in labels]
            ports = [port for port in ports if port.name == settings.output] or ports
        else:
            ports = [port for port in signature.outputs if port.name == output]
        if misfit := _classifier_misfit(each, ports):
            return misfit
    return None


def _classifier_misfit(labels: Labels, ports: list[Port]) -> str | None:
    """Labels that are meant for any of several outputs need to fit only one."""
    misfit = None
    for port in ports:
        if _is_class_index(port):
            continue
        if (classes := vector_length(port)) is None:
            return None
        try:
            labels.fitted(classes)
        except SetupError as error:
            misfit = misfit or str(error)
        else:
            return None
    return misfit


def _is_class_index(port: Port) -> bool:
    """One integer for each row of a batch is the class that the model chose, and not a score for each class."""
    return port.dtype.is_integer and all(size in (1, None) for size in port.shape)
