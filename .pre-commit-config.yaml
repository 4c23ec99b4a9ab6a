# The hooks run the tools that `make setup` installs, so constraints.txt pins their versions here and in CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        files: ^(flows|loaders|shardmill|tasks)/.*\.py$
        pass_filenames: false
      - id: import-linter
        name: import layers
        entry: .venv/bin/lint-imports
        language: unsupported
        files: ^(flows|loaders|shardmill|tasks)/.*\.py$
        pass_filenames: false
