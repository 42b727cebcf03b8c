# Copy this file to .github/workflows/models.yml. requirements.txt must list pytest-modeleval.
name: models

on:
  pull_request:
  push:
    branches: [main] # populates the cache that pull requests read
  workflow_dispatch:
    inputs:
      record:
        description: Record a new baseline on the runner
        type: boolean

permissions:
  contents: read
  pull-requests: write

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      TIER: smoke
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
          cache: pip
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install -r requirements.txt
      - name: Cache servers and models
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/pytest-modeleval
            ~/.cache/huggingface/hub
            ~/.ollama/models
          key: models-${{ runner.os }}-${{ env.TIER }}-${{ hashFiles('candidates.yaml', 'requirements.txt') }}

      - name: Check against the baseline, or record it
        env:
          RECORD: ${{ inputs.record && '--modeleval-update-baseline' || '' }}
        run: >-
          pytest bench -m "$TIER" --modeleval-baseline=results/baseline --modeleval-output=results/ci
          ${RECORD:+"$RECORD"}

      - name: Job summary
        if: ${{ !cancelled() }}
        run: |
          mkdir -p results/ci
          test -f results/ci/summary.md || echo "**The models were not checked.** See the log." > results/ci/summary.md
          cat results/ci/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Comment
        # The token of a pull request from a fork has no write permission.
        if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}
        run: gh pr comment "$NUMBER" --body-file results/ci/summary.md
      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: results/ci
      - name: Keep the new baseline
        if: ${{ inputs.record }}
        uses: actions/upload-artifact@v4
        with:
          name: baseline
          path: results/baseline
