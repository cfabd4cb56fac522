PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python

.PHONY: demo test test-slow test-libraries lint docs figures bench

demo: $(VENV)/with-examples
	$(RUN) examples/restore_faces.py

# Compiling each small model would take longer than these tests. The slow ones use the real backends.
test: $(VENV)/with-test
	PYTENSOR_FLAGS=cxx=,mode=FAST_COMPILE $(RUN) -m pytest -q -n 2 -m "not slow"

test-slow: $(VENV)/with-test $(VENV)/with-peers
	$(RUN) -m pytest -q -n 2 -m slow

# The libraries that are built on PyMC need two versions of it, and Python 3.12 or later.
test-libraries:
	for extra in libraries causalpy; do \
		$(MAKE) .venv-$$extra/with-test .venv-$$extra/with-$$extra VENV=.venv-$$extra && \
		.venv-$$extra/bin/python -m pytest -q -m slow tests/test_libraries.py || exit 1; \
	done

lint: $(VENV)/with-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# A warning, such as a broken link, fails the build. `make test-slow` runs the pages' code.
docs: $(VENV)/with-docs
	$(RUN) -m sphinx --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

# Redraws the manual's pictures, with every example at full size.
figures: $(VENV)/with-examples
	PYTHONPATH=examples $(RUN) docs/draw_tutorial.py
	for path in $$(grep -l 'parse_args()' examples/*.py); do $(RUN) $$path --out docs/figures || exit 1; done

# TABLE=file.npz adds a table of your own, with arrays `train` and `test`.
bench: $(VENV)/with-examples $(VENV)/with-bench
	for name in models nonlinear libraries polytope tails samplers modes constraints normalizer probabilities process scaling calls edges; do $(RUN) benchmarks/$$name.py || exit 1; done
	$(RUN) benchmarks/learning.py $(TABLE)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
