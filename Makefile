# `make demo` and `make test` each set up a fresh Debian machine first, and say what they install.
# SWITCH=embedded or SWITCH=bmv2 chooses the switch. By default it is BMv2 if that is on PATH.

PYTHON ?= python3
BIN := .venv/bin

# Labs make network namespaces. What runs as root leaves no files of root's in the checkout.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
AS_ROOT := $(SUDO) env "PATH=$$PATH:/usr/sbin:/sbin" "SWITCH=$(SWITCH)" \
	$(if $(FANWALL_SEED),"FANWALL_SEED=$(FANWALL_SEED)") \
	$(if $(SUDO),PYTHONDONTWRITEBYTECODE=1 HYPOTHESIS_STORAGE_DIRECTORY=/root/.cache/hypothesis)
PYTEST := $(AS_ROOT) $(BIN)/python -m pytest $(if $(SUDO),-p no:cacheprovider)

.PHONY: build build-test demo test test-quick test-long lint p4 tofino performance clean
.NOTPARALLEL:

build: packages-run .venv/installed-run

build-test: packages-test .venv/installed-test

demo: build
	@$(AS_ROOT) $(BIN)/fanwall lab demo $(if $(SWITCH),--switch "$(SWITCH)")

# Most tests wait more than they compute, so they run in parallel, with the linters beside them.
# All three parts run, and any that fails fails the target. WORKERS=0 runs one test at a time.
WORKERS ?= $(shell expr $$(nproc) + 1)
test: build-test
	$(PYTEST) -m "alone and not long" || failed=1; \
	nice $(MAKE) --no-print-directory lint & \
	$(PYTEST) -m "not alone and not long" -n $(WORKERS) --maxprocesses 4 || failed=1; \
	wait $$! && test -z "$$failed"

# Needs no root, so it installs no Debian package. It does need gcc, python3-dev and python3-venv.
test-quick: .venv/installed-quick
	$(BIN)/python -m pytest --quick -q -rfE

test-long: build-test
	$(PYTEST) -m long

lint: build-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/lint_c.py

p4: build
	$(BIN)/python -m fanwall.p4c bmv2

# CHIPS=tofino1 or CHIPS=tofino2 builds only that one.
tofino: build
	$(BIN)/python -m fanwall.p4c tofino --record $(CHIPS)

# SIGNATURES names the rule file. ONLY="mix express" runs only those blocks of the page.
performance: build
	$(if $(SIGNATURES),,$(error name the rules: make performance SIGNATURES=et-open.rules))
	@scripts/setup scripts/packages-bench.txt
	$(AS_ROOT) $(BIN)/python -m fanwall_bench.page --signatures "$(SIGNATURES)" \
		--readme README.md docs/performance.md $(ONLY)

clean:
	rm -rf .venv build dist .mypy_cache .ruff_cache .pytest_cache .hypothesis

.PHONY: packages-run packages-test
packages-run:
	@scripts/setup scripts/packages-run.txt

packages-test:
	@scripts/setup scripts/packages-run.txt scripts/packages-test.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-run: pyproject.toml | $(BIN)/pip
	@echo "Installing fanwall and its Python dependencies into .venv."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/installed-quick: pyproject.toml | $(BIN)/pip
	@echo "Installing fanwall, its Python dependencies and the test tools into .venv."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test]'
	@touch $@ .venv/installed-run

.venv/installed-test: pyproject.toml | $(BIN)/pip
	@echo "Installing fanwall, its Python dependencies, the test tools and the linters into .venv."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test,lint]'
	@touch $@ .venv/installed-run .venv/installed-quick
