PYTHON ?= python3
DEMO = .venv-demo/bin/planforge
PROJECT = --project data
PYTEST = .venv-test/bin/pytest --dist worksteal

.PHONY: demo test test-slow lint constraints

demo: .venv-demo/installed
	.venv-demo/bin/python data/fetch.py
	$(DEMO) build $(PROJECT)
	$(DEMO) deploy resnet18 --target desktop $(PROJECT)
	$(DEMO) audit --target desktop $(PROJECT)
	@echo
	@echo "To see it all in Dagster's UI: $(DEMO) ui $(PROJECT)"

test: .venv-test/installed
	$(PYTEST) -n auto --maxprocesses 4 -m 'not slow' $(ARGS)

# The 100 kills, and the tests that start a daemon, Celery or a browser, or install the package.
# They mostly wait, so three fit on two cores.
test-slow: .venv-test/installed
	$(PYTEST) -n 3 -m slow $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# Takes uv. The versions are those that suit every supported Python.
constraints:
	uv pip compile pyproject.toml --extra test --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

# .venv-NAME holds the package with its extra NAME.
.venv-%/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("planforge needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
