# The models to measure.
candidates:
  # A tiny model that verifies the setup: pytest bench -m smoke. It downloads what it needs, Ollama included.
  # A run of only the smoke tier has no ranking, so give your own models another tier.
  - tag: smollm2-360m
    source: hf://HuggingFaceTB/SmolLM2-360M-Instruct
    quantization: q8_0
    tier: smoke
    languages: [en]

  # Any Ollama tag: pytest bench -m tier1
  - tag: qwen3:4b-instruct-2507-q4_K_M
    tier: 1
  - tag: gemma3:1b-it-q4_K_M
    tier: 1

  # An external server, such as LM Studio or vLLM:
  # - tag: my-model
  #   backend: openai-compat
  #   endpoint: http://localhost:1234/v1
