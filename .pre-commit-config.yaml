# The hooks run the tools that `make lint` installs, so they check exactly what CI checks.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cpp|h)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^src/.*\.py$
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^src/.*\.py$
        pass_filenames: false
