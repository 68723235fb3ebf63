FASHION_MNIST := $(BUILD)/examples/fashion_mnist
FASHION_MNIST_OBJECTS := $(call objects,$(call sources_in,examples/fashion_mnist))

.PHONY: examples examples-dependencies demo
examples: $(FASHION_MNIST)
# For tests/demo_test.sh.
check-scripts: examples

examples-dependencies:
	$(Q)scripts/dependencies.sh check examples

$(FASHION_MNIST_OBJECTS): EXTRA_CFLAGS = -O3 $(shell $(PKG_CONFIG) --cflags zlib)
$(FASHION_MNIST_OBJECTS): | examples-dependencies

# The static library, so that the program runs from the build folder with no library path.
$(FASHION_MNIST): $(FASHION_MNIST_OBJECTS) $(BUILD)/lib/libpserver.a
	$(call link,$(CLIENT_LIBS) $(shell $(PKG_CONFIG) --libs zlib))

# A sub-make, because prerequisites would be built alongside the installation instead of after it.
demo:
	$(Q)scripts/dependencies.sh install demo
	$(Q)$(MAKE) all examples
	$(Q)BUILD=$(BUILD) scripts/demo.sh
