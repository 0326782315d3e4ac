# Every target fetches what it needs into .deps/, at the versions in tools/requirements/.
PYTHON ?= python3
DEPS := $(CURDIR)/.deps
BIN := .deps/venv/bin
ENGINE = $(if $(shell command -v docker),docker,podman)
IMAGE = gpu
GPU_STACK = .deps/triton/.done .deps/gpu-ort/.done .deps/gpu-ort-cuda12/.done
SITE = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
# Lets an environment in .deps/ import the packages in tools/.
ADD_TOOLS = for site in $(@D)/lib/python3.*/site-packages; do echo ../../../../../tools > $$site/tools.pth; done

# triton-sys runs bindgen. The libclang wheel has no stddef.h, so the C compiler lends its own.
export LIBCLANG_PATH := $(DEPS)/libclang
export BINDGEN_EXTRA_CLANG_ARGS := -isystem "$(shell $(CC) -print-file-name=include)"

# CUDA 12's wheels compile our kernels, for drivers from 525 on. An NVCC of your own takes their place.
ifeq ($(origin NVCC),undefined)
export NVCC := $(DEPS)/nvcc/nvidia/cu13/bin/nvcc
export CUDA12_WHEELS := $(DEPS)/cuda12
endif

# Python's onnxruntime would report every test and benchmark to Microsoft.
export ORT_DISABLE_TELEMETRY ?= 1

# Stable Rust ships AddressSanitizer, but takes its flag only with RUSTC_BOOTSTRAP. Build scripts are left plain.
HOST = $(shell rustc --print host-tuple)
ASAN = RUSTC_BOOTSTRAP=1 CARGO_BUILD_TARGET=$(HOST) CARGO_TARGET_DIR=target/$@ RUSTFLAGS="-Zsanitizer=address $(1)"
COVERAGE = -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
TARGETS = strings config ops graph
SECONDS = 600
LONGEST = 512

.PHONY: dist demo serve test test-tensorrt lint bench soak fuzz sanitize gpu-check gpu-trace licenses packages image release-check toolchain clean

# The example is built apart, as its author would, since a workspace's crates share their features.
dist: toolchain
	cargo build --release --locked --workspace --exclude rustops-fuzz --exclude own-op
	cargo build --release --locked --package own-op
	install -D -t dist/backends/rustops target/release/libtriton_rustops.so
	install -D -t dist/lib target/release/librustops_ort.so
	install -D -t dist/bin target/release/rustops
	install -C "$(SITE)"/onnxruntime/capi/libonnxruntime.so.* dist/backends/rustops/libonnxruntime.so

demo: dist .deps/triton/.done
	$(BIN)/python -m demo $(if $(PICTURE),"$(PICTURE)")

serve: dist .deps/triton/.done
	dist/bin/rustops serve --tritonserver .deps/triton/pytriton/tritonserver/bin/tritonserver $(or $(ARGS),model_repository)

test: dist $(GPU_STACK) .deps/oldest-ort/.done .deps/polygraphy/.done .deps/peers/.done
	cargo test --locked --package rustops --package rustops-fuzz
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

# Holds each export in the folder ARGS, as prepared for TensorRT, to its provider's rules.
test-tensorrt: dist
	RUSTOPS_CORPUS="$(abspath $(ARGS))" cargo test --locked --package rustops --package rustops-fuzz --test runtime tensorrt -- --ignored

lint: toolchain
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --package own-op -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: dist .deps/triton/.done .deps/peers/.done .deps/hub/.done .deps/oracles/.done
	.deps/oracles/bin/python -m benches $(ARGS)
	cargo bench --locked --bench instruction_sets

soak: dist .deps/triton/.done
	cargo build --locked --example user_ops
	$(BIN)/python -m soak $(ARGS)

fuzz: toolchain
	$(call ASAN,$(COVERAGE)) NVCC= cargo build --locked --package rustops-fuzz --features libfuzzer
	for target in $(TARGETS); do \
	  mkdir -p target/fuzz/$$target && FUZZ_TARGET=$$target target/fuzz/$(HOST)/debug/fuzz target/fuzz/$$target \
	    -artifact_prefix=target/fuzz/$$target- -max_total_time=$(SECONDS) -timeout=10 -len_control=0 -max_len=$(LONGEST) \
	    -print_final_stats=1 $(ARGS) || exit; \
	done

# At each switch between the CUDA simulator's stacks, the sanitizer would clear up to 64 MiB of its records.
# With larger thread stacks it sees that the span is no stack, warns once, and leaves them.
# Libraries stay loaded on purpose, which it would call leaks, and one test expects its child to die of SIGSEGV.
sanitize: dist
	$(call ASAN) RUST_MIN_STACK=134217728 ASAN_OPTIONS=detect_leaks=0:handle_segv=0 cargo test --locked --tests $(ARGS)

gpu-check: dist .deps/triton/.done .deps/peers/.done
	$(BIN)/python -m gpu_check $(ARGS)

# Only the JSON goes to stdout.
gpu-trace:
	@$(MAKE) --no-print-directory dist $(GPU_STACK) >&2
	@$(BIN)/python -m harness.gpu_trace $(ARGS)

licenses: toolchain
	$(BIN)/python -m release.licenses dist/share/licenses/rustops

packages: dist licenses
	rm -rf packages
	$(BIN)/python -m release.tarball packages
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir packages .
	cd packages && sha256sum * > SHA256SUMS

# podman drops the health check unless it builds in Docker's format.
image:
	BUILDAH_FORMAT=docker $(ENGINE) build --file docker/Dockerfile --target $(IMAGE) --tag triton-rustops:$(IMAGE) $(ARGS) .

release-check: packages .deps/triton/.done
	$(BIN)/python -m pytest tests/release $(ARGS)

clean:
	rm -rf target dist packages .deps

toolchain: .deps/venv/.done .deps/nvcc/.done .deps/cuda12/.done

.deps/venv/.done: tools/requirements/dev.txt
	$(PYTHON) -m venv .deps/venv
	$(BIN)/python -m pip install --quiet -r $<
	ln -sfn "$$($(BIN)/python -c 'import clang; print(*clang.__path__)')/native" .deps/libclang
	$(ADD_TOOLS)
	touch $@

# Only conda-forge has mmcv ready built, so the benchmarks and the oracle scripts need micromamba.
.deps/oracles/.done: tools/requirements/oracles.yml tools/requirements/dev.txt
	micromamba create --yes --quiet --prefix "$(DEPS)/oracles" --file $<
	.deps/oracles/bin/python -m pip install --quiet -r tools/requirements/dev.txt
	$(ADD_TOOLS)
	touch $@

# Wheels that are wanted for their files, each set in a folder of its own.
.deps/%/.done: tools/requirements/%.txt | .deps/venv/.done
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) -r $<
	touch $@
