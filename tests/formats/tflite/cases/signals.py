from formats.tflite.cases import case, drawn, model, real, tensor

COMPLEX = tensor("complex64")

for shape, lengths in (((2, 4, 8), [4, 8]), ((3, 1, 11), [1, 16]), ((5, 9), [8, 4])):

    @model()
    def spectrum(net, shape=shape, lengths=lengths):
        result = net.add("RFFT2D", real(*shape), lengths, out=COMPLEX)
        net.returns(*(net.add(name, result, out=real()) for name in ("REAL", "IMAG", "COMPLEX_ABS")))


@model()
def complex_arithmetic(net):
    """A spectrogram's frames are transformed as images of one row."""
    rows = net.add("SQUEEZE", net.add("RFFT2D", real(3, 1, 8), [1, 8], out=COMPLEX), squeezeDims=[-2])
    filtered = net.add("MUL", rows, drawn(tensor("complex64", 5)).but(data=drawn(real(10)).data.view("complex64")))
    masked = net.add("MUL", filtered, net.add("CAST", real(3, 1), out=COMPLEX))
    moved = net.add("TRANSPOSE", net.add("EXPAND_DIMS", net.add("RESHAPE", masked, [5, -1]), -1), [2, 1, 0])
    wide = net.add("BROADCAST_TO", moved, [2, 3, 5])
    shape = net.add("SHAPE", wide, out=tensor("int32"), outType=2)
    net.returns(net.add("IMAG", wide, out=real()), net.add("CAST", wide, out=real()), shape)


for samples, squared in ((100, True), (64, False), (10, False)):
    case("AudioSpectrogram", real(samples, 2), custom={"window_size": 24, "stride": 10, "magnitude_squared": squared})
for low, high in ((20, 4000), (300, 8000)):
    options = {"lower_frequency_limit": low, "upper_frequency_limit": high}
    options |= {"filterbank_channel_count": 20, "dct_coefficient_count": 13}
    case("Mfcc", real(1, 3, 257, bounds=(0, 9), fixed=[2]), 16000, custom=options)
