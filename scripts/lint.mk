CLANG_FORMAT ?= clang-format
CLANG_TIDY ?= clang-tidy
RUFF := $(BUILD)/lint-venv/bin/ruff
MYPY := $(BUILD)/lint-venv/bin/mypy

SOURCE_FOLDERS := $(wildcard cli client common cuda examples http include scripts server store tests .ci)
SOURCE_FILES := $(sort $(shell find $(SOURCE_FOLDERS) -type f))
FORMATTED_FILES := $(filter %.c %.h %.cu %.cuh %.cc %.cpp,$(SOURCE_FILES))
SHELL_FILES := $(filter %.sh .ci/run,$(SOURCE_FILES))
PYTHON_FILES := $(filter %.py,$(SOURCE_FILES))
# One target a file, such as tidy/common/log.c, so that they run in parallel.
TIDY_TARGETS := $(addprefix tidy/,$(filter %.c,$(SOURCE_FILES)))

.PHONY: lint lint-format lint-shell lint-python format $(TIDY_TARGETS)
# A sub-make, because prerequisites would run alongside the installation instead of after it.
lint:
	$(Q)BUILD=$(BUILD) scripts/dependencies.sh install lint
	$(Q)$(MAKE) --keep-going --output-sync lint-format lint-shell lint-python $(TIDY_TARGETS)
	@echo "Lint found nothing."

lint-format:
	$(Q)$(CLANG_FORMAT) --dry-run -Werror $(FORMATTED_FILES)

lint-shell:
	$(Q)shellcheck --external-sources $(SHELL_FILES)

lint-python:
ifneq ($(PYTHON_FILES),)
	$(Q)$(RUFF) check --no-cache --quiet $(PYTHON_FILES)
	$(Q)$(RUFF) format --no-cache --check --quiet $(PYTHON_FILES)
	$(Q)$(MYPY) --strict --ignore-missing-imports --no-error-summary --cache-dir $(BUILD)/mypy-cache \
		$(filter-out tests/%,$(PYTHON_FILES))
endif

# -fno-caret-diagnostics only drops the count of warnings in system headers, which --quiet leaves.
$(TIDY_TARGETS): tidy/%: % | $(GENERATED_HEADERS)
	@echo "  TIDY $<"
	$(Q)$(CLANG_TIDY) --quiet $< -- -std=gnu11 $(INCLUDES) $(patsubst -I%,-isystem %,$(PACKAGE_CFLAGS)) \
		$(CPPFLAGS) $(TIDY_CFLAGS) -fno-caret-diagnostics

format:
	$(Q)$(CLANG_FORMAT) -i $(FORMATTED_FILES)
