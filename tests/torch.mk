# make test-torch PYTHON=...  compares the optimizers with torch.optim, and opens a save with safetensors.
# It is not part of `make test`: that Python needs torch and safetensors, which nothing here installs.

PYTHON ?= python3

.PHONY: test-torch
test-torch: all
	$(Q)$(PYTHON) tests/torch_reference.py $(BUILD)
