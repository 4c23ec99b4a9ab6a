name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-full:
    uses: ./.github/workflows/test.yml
    with:
      target: test-full
