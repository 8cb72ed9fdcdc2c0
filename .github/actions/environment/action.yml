name: Environment
description: Sets up Python, and a .venv with PyTorch's CPU build. The default build brings gigabytes of CUDA libraries.

inputs:
  python:
    description: The version of Python.
    default: "3.13"

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - shell: bash
      run: |
        echo UV_TORCH_BACKEND=cpu >> "$GITHUB_ENV" # for .ci/other-torch
        python -m venv .venv
        .venv/bin/python -m pip install uv
        .venv/bin/uv pip install --python .venv --torch-backend cpu torch torchvision
