# make bench [BENCH_WORKLOADS=tiny-tcp,adam] [BENCH_ROUNDS=3]
# BENCH_PYTHON and BENCH_MXNET_PYTHON name interpreters that already have the packages which
# scripts/dependencies.sh would install for them.

BENCH_FLAGS = --pserver $(PSERVER) --output $(BUILD)/bench \
	--mxnet_python $(or $(BENCH_MXNET_PYTHON),$(BUILD)/mxnet-venv/bin/python) \
	$(if $(BENCH_WORKLOADS),--workloads $(BENCH_WORKLOADS)) $(if $(BENCH_ROUNDS),--rounds $(BENCH_ROUNDS))

.PHONY: bench
bench:
	$(Q)BUILD=$(BUILD) scripts/dependencies.sh install bench
	$(Q)$(MAKE) $(PSERVER)
	$(Q)$(or $(BENCH_PYTHON),$(BUILD)/bench-venv/bin/python) -B scripts/bench/compare.py $(BENCH_FLAGS)
