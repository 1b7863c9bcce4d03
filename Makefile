PYTHON ?= python3
MUTATIONS ?= 2000
VENV := .venv
FIRST_RELEASE := 1f32b7dff45573c590dac58fef20ef0e88166b1d
BIN := $(VENV)/bin
PIP := $(BIN)/pip install
BUILD := pyproject.toml hatch_build.py $(wildcard drivers/inferd_xnnpack/kernels/csrc/* daemon/inferd/tasks/vision/csrc/*)
# Or each of the many processes that tests start would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run wheel test test-models test-decoders test-frigate test-arm test-install test-boot test-driver fuzz lint format docs bench bench-board bench-arm bench-sizes bench-tasks bench-release bench-opencl bench-load soak clean

run: $(VENV)/.daemon  ## serve the example model on 127.0.0.1:8000
	$(BIN)/inferd serve examples/models $(ARGS)

wheel: | $(BIN)/pip  ## into dist; MACHINE=aarch64 builds for that processor
	INFERD_MACHINE=$(MACHINE) $(BIN)/pip wheel --no-deps --wheel-dir dist .

test: $(VENV)/.tools $(VENV)/.opencl  ## the tests; those on the model corpus are skipped without it
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-models: $(VENV)/.tools build/optimum/.installed build/peers/.installed build/piper/.installed  ## public models, which it downloads, against their makers' runtimes
	$(PIP) --editable '.[models]'
	$(BIN)/pytest -m on_demand tests/test_public_models.py tests/test_public_folders.py $(ARGS)

MAKERS := $(patsubst tests/makers/export_%.py,build/decoders/.%,$(wildcard tests/makers/export_*.py))
test-decoders: $(VENV)/.tools $(MAKERS)  ## the picture decoders against their makers' own post-processing; needs the corpus
	$(BIN)/pytest -m on_demand tests/makers $(ARGS)

test-frigate: $(VENV)/.tools $(MAKERS) build/frigate/.installed  ## the detector class of the checkout in FRIGATE against the daemon
	$(if $(FRIGATE),,$(error set FRIGATE to the folder of a checkout of Frigate))
	FRIGATE=$(abspath $(FRIGATE)) $(BIN)/pytest -m on_demand tests/test_frigate_itself.py $(ARGS)

test-arm: $(VENV)/.tools  ## the driver tests and corpus models on the aarch64 wheel, under qemu-user
	$(BIN)/pytest -m on_demand tests/test_arm.py $(ARGS)

test-install: $(VENV)/.tools  ## a git URL, and the wheel on each of python3.11 to python3.13, which must be there
	$(BIN)/pytest -m '' -rP tests/test_install.py $(ARGS)

test-boot: $(VENV)/.tools  ## the manual's commands in a Debian machine, under qemu-system; needs root
	$(BIN)/pytest -m on_demand tests/test_boot.py $(ARGS)

test-driver: $(VENV)/.tools $(VENV)/.opencl  ## the common cases on the installed driver DRIVER
	cd tests && ../$(BIN)/python -m support.conformance $(DRIVER)

fuzz: $(VENV)/.tools $(VENV)/.opencl  ## a long search for a damaged file that is mishandled
	INFERD_MUTATIONS=$(MUTATIONS) $(BIN)/pytest --numprocesses auto --timeout 0 tests/formats tests/passes -k "damage or random_graphs" $(ARGS)

lint: $(VENV)/.tools  ## style, types and import layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

docs: $(VENV)/.tools  ## write docs/operators.md from the tables in the code, and docs/config.md
	cd tests && ../$(BIN)/python -m support.config_page > ../docs/config.md
	cd tests && ../$(BIN)/python -m support.operator_page > ../docs/operators.md

bench: build/peers/.installed build/optimum/.installed build/triton/.installed build/mlserver/.installed  ## beside other runtimes and servers
	build/peers/bin/python benchmarks/compare.py $(ARGS)

bench-board: build/peers/.installed  ## only today's vision networks, as one block for a report
	build/peers/bin/python benchmarks/compare.py recent --threads 1 --threads $(shell nproc) $(ARGS)

bench-arm: build/peers/.installed $(VENV)/.tools  ## estimates for a Cortex-A76; needs llvm-19, qemu-user and a cross-compiler
	rm -rf build/arm
	cd tests && ../$(BIN)/python -m support.arm ../build/arm
	cd benchmarks && ../build/peers/bin/python -m arm ../build/arm $(ARGS)

bench-sizes: build/peers/.installed build/optimum/.installed  ## only the work whose size changes
	build/peers/bin/python benchmarks/compare.py 'sizes/*' $(ARGS)

bench-tasks: $(VENV)/.tools $(patsubst %,build/%/.installed,peers optimum piper faster-whisper)  ## text and speech over HTTP
	$(BIN)/python benchmarks/compare_tasks.py $(ARGS)

bench-release: build/peers/.installed build/release/.installed  ## today's daemon beside the first release
	build/peers/bin/python benchmarks/compare_release.py build/release $(ARGS)

bench-opencl: build/peers/.installed  ## time the OpenCL driver beside tinygrad's
	build/peers/bin/python benchmarks/compare_opencl.py $(ARGS)

bench-load: build/peers/.installed  ## time and memory to load 1,000 and 10,000 operators
	build/peers/bin/python benchmarks/load_scaling.py

soak: $(VENV)/.tools build/optimum/.installed  ## swaps, kills, overload and memory; ARGS may name scenarios
	$(PIP) --quiet --editable '.[models]'
	cd benchmarks && OPENBLAS_NUM_THREADS=1 ../$(BIN)/python -m soak $(ARGS)

clean:
	rm -rf $(VENV) build dist drivers/inferd_xnnpack/lib daemon/inferd/tasks/vision/lib

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.daemon: $(BUILD) | $(BIN)/pip
	@echo "Installing inferd into $(VENV). That downloads XNNPACK and compiles our kernels, which takes a few minutes."
	$(PIP) --editable .
	touch $@

$(VENV)/.tools: $(BUILD) | $(BIN)/pip
	@echo "Installing inferd and its test tools into $(VENV), which takes a few minutes."
	$(PIP) --editable '.[test,lint]'
	touch $@ $(VENV)/.daemon

# An OpenCL runtime that only this environment sees: pyopencl's loader also reads the .icd files in its own .libs.
# The PoCL of the package index is second choice, since it builds no kernel on a processor newer than its LLVM.
$(VENV)/.opencl: | $(VENV)/.tools
ifeq ($(shell uname -m),x86_64)
	if command -v micromamba > /dev/null; then \
	    micromamba create --yes --prefix $(abspath $(VENV))/pocl --channel conda-forge pocl-cpu=7.1 && \
	    install -D -m 644 $(VENV)/pocl/etc/OpenCL/vendors/pocl.icd \
	        "$$(echo $(VENV)/lib/python3*/site-packages)/pyopencl/.libs/pocl.icd"; \
	else \
	    $(PIP) 'pyopencl[pocl]'; \
	fi
endif
	touch $@

# The makers' runtimes and exporters, apart from the product's environment. The executorch wheel asks for a CUDA
# toolchain that neither its runtime nor its exporter needs, so its real requirements are listed in peers.txt.
build/peers/.installed: benchmarks/peers.txt pyproject.toml
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --editable . --requirement benchmarks/peers.txt
	build/peers/bin/pip install --quiet --no-deps executorch==1.6.0
	build/peers/bin/pip uninstall --quiet --yes openvino-telemetry
	touch $@

# It exports the ONNX decoders, and needs an older transformers than onnxruntime-genai's builder does.
build/optimum/.installed:
	$(PYTHON) -m venv build/optimum
	build/optimum/bin/pip install --quiet torch==2.13.0 optimum-onnx==0.1.0 'transformers==4.57.*' onnxruntime==1.32.0 \
	    'sentence-transformers==5.1.*' ctranslate2
	touch $@

build/faster-whisper/.installed:
	$(PYTHON) -m venv build/faster-whisper
	build/faster-whisper/bin/pip install --quiet faster-whisper==1.2.1 'tokenizers<1'
	touch $@

# Piper's own package brings its own espeak-ng.
build/piper/.installed:
	$(PYTHON) -m venv build/piper
	build/piper/bin/pip install --quiet piper-tts==1.8.0 onnxruntime==1.32.0
	touch $@

# It exports today's vision networks, and torchvision needs a newer torch than ExecuTorch does.
build/vision/.installed:
	$(PYTHON) -m venv build/vision
	build/vision/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 ultralytics timm 'transformers==5.*' onnxslim onnxruntime==1.32.0 pnnx
	touch $@

# The makers' packages for test-decoders. These two environments also see build/vision's, which saves a copy of torch.
# A package whose pins clash with that torch comes without its requirements, and what it really needs is listed.
makers_REQUIREMENTS := --requirement tests/makers/requirements.txt
makers_PINNED := yolox==0.3.0 yolov5==7.0.14 super-gradients==3.7.1 data-gradients==0.3.2 torchmetrics==0.8
ultralytics-8.3_REQUIREMENTS := pycocotools scipy
ultralytics-8.3_PINNED := ultralytics==8.3.253
build/makers/.installed: tests/makers/requirements.txt
build/makers/.installed build/ultralytics-8.3/.installed: build/%/.installed: build/vision/.installed
	$(PYTHON) -m venv build/$*
	realpath build/vision/lib/python3*/site-packages > "$$(echo build/$*/lib/python3*/site-packages)/vision.pth"
	build/$*/bin/pip install --quiet $($*_REQUIREMENTS)
	build/$*/bin/pip install --quiet --no-deps --no-build-isolation $($*_PINNED)
	touch $@

# What Frigate's detectors import, with its own versions of the libraries that the protocol depends on.
build/frigate/.installed:
	$(PYTHON) -m venv build/frigate
	build/frigate/bin/pip install --quiet 'pyzmq==26.2.*' 'pydantic==2.10.*' ai-edge-litert==2.4.1 onnxruntime==1.32.0 \
	    opencv-python-headless peewee pillow psutil py3nvml requests ruamel.yaml unidecode
	touch $@

# Later wheels have neither the face detection graphs nor their models.
build/mediapipe/.installed:
	$(PYTHON) -m venv build/mediapipe
	build/mediapipe/bin/pip install --quiet 'numpy<2' 'protobuf<5' absl-py attrs flatbuffers matplotlib 'opencv-python-headless<4.12' pycocotools
	build/mediapipe/bin/pip install --quiet --no-deps mediapipe==0.10.21
	touch $@

# Each export script runs in a scratch folder, with its maker's downloads and telemetry turned off.
build/decoders/.%: EXPORTER = build/makers
build/decoders/.mediapipe: EXPORTER = build/mediapipe
build/decoders/.mediapipe: build/mediapipe/.installed
build/decoders/.ultralytics_8_3: EXPORTER = build/ultralytics-8.3
build/decoders/.ultralytics_8_3: build/ultralytics-8.3/.installed tests/makers/export_ultralytics.py
build/decoders/.%: tests/makers/export_%.py tests/makers/cases.py tests/makers/weights.py build/makers/.installed
	mkdir -p $@.scratch
	cd $@.scratch && YOLO_OFFLINE=true YOLO_AUTOINSTALL=false YOLOv5_AUTOINSTALL=false YOLO_VERBOSE=false \
	    YOLO_CONFIG_DIR=$$PWD YOLOV5_CONFIG_DIR=$$PWD SUPER_GRADIENTS_LOG_DIR=$$PWD UPLOAD_LOGS=FALSE CRASH_HANDLER=FALSE \
	    HF_HUB_OFFLINE=1 ORT_DISABLE_TELEMETRY=1 $(abspath $(EXPORTER))/bin/python -W ignore $(abspath $<) ..
	rm -r $@.scratch
	touch $@

# The first release is built from this repository's history, so a shallow clone must fetch that first.
build/release/.installed:
	$(PYTHON) -m venv build/release
	build/release/bin/pip install --quiet 'git+file://$(CURDIR)@$(FIRST_RELEASE)'
	touch $@

# The servers, each apart, since their requirements clash.
triton_REQUIREMENTS := nvidia-pytriton
mlserver_REQUIREMENTS := mlserver uvloop==0.21.0
build/triton/.installed build/mlserver/.installed: build/%/.installed:
	$(PYTHON) -m venv build/$*
	build/$*/bin/pip install --quiet $($*_REQUIREMENTS) onnxruntime==1.32.0
	touch $@
