# The models to measure. docs/files.md describes every key.
# The tags, sizes and tiers after `smoke` follow MemPalace's model_eval (MIT), so that results are comparable.
# expected_vram_mb is an estimate, not a measurement.

candidates:
  # Smoke: two tiny models that check the setup on both servers. A run of only this tier has no ranking.
  - tag: smollm2-135m
    backend: ollama
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    family: smollm2
    size_b: 0.135
    variant: instruct
    quantization: q8_0
    tier: smoke
    languages: [en]
    samples: 3
    options: {max_tokens: 320}  # tiny models loop, and the default limit would double the run time

  - tag: smollm2-360m
    backend: llama.cpp
    source: hf://HuggingFaceTB/SmolLM2-360M-Instruct
    family: smollm2
    size_b: 0.36
    variant: instruct
    quantization: q8_0
    tier: smoke
    languages: [en]
    samples: 3
    options: {max_tokens: 320}  # tiny models loop, and the default limit would double the run time

  # Tier 1: 1B to 4B instruct models, the first ones to compare.
  - tag: qwen3:4b-instruct-2507-q4_K_M
    family: qwen3
    size_b: 4.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 2500
    tier: 1

  - tag: qwen3:4b-instruct-2507-q8_0
    family: qwen3
    size_b: 4.0
    variant: instruct
    quantization: q8_0
    expected_vram_mb: 4300
    tier: 1
    notes: The same weights as the entry above, at 8 bits.

  - tag: qwen2.5:3b-instruct-q4_K_M
    family: qwen2.5
    size_b: 3.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 1900
    tier: 1

  - tag: gemma3:4b-it-q4_K_M
    family: gemma3
    size_b: 4.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 3300
    tier: 1

  - tag: gemma3:4b-it-qat
    family: gemma3
    size_b: 4.0
    variant: instruct
    quantization: qat
    expected_vram_mb: 4000
    tier: 1
    notes: Trained for 4 bits, where the entry above was quantized afterwards.

  - tag: gemma3:1b-it-q4_K_M
    family: gemma3
    size_b: 1.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 815
    tier: 1

  - tag: llama3.2:3b-instruct-q4_K_M
    family: llama3.2
    size_b: 3.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 2000
    tier: 1

  - tag: llama3.2:1b-instruct-q4_K_M
    family: llama3.2
    size_b: 1.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 808
    tier: 1

  - tag: phi3.5:3.8b-mini-instruct-q4_K_M
    family: phi3.5
    size_b: 3.8
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 2400
    tier: 1

  # Tier 2: under 2B parameters, for machines with little memory.
  - tag: qwen3:1.7b-q4_K_M
    family: qwen3
    size_b: 1.7
    variant: mixed
    quantization: q4_K_M
    expected_vram_mb: 1400
    tier: 2
    notes: Can think; measured with thinking off.

  - tag: qwen3:0.6b-q4_K_M
    family: qwen3
    size_b: 0.6
    variant: mixed
    quantization: q4_K_M
    expected_vram_mb: 523
    tier: 2
    notes: Can think; measured with thinking off.

  - tag: qwen2.5:1.5b-instruct-q4_K_M
    family: qwen2.5
    size_b: 1.5
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 986
    tier: 2

  - tag: qwen2.5:0.5b-instruct-q4_K_M
    family: qwen2.5
    size_b: 0.5
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 398
    tier: 2

  - tag: gemma3:270m-it-q8_0
    family: gemma3
    size_b: 0.27
    variant: instruct
    quantization: q8_0
    expected_vram_mb: 292
    tier: 2

  # Tier 3: unquantized, to measure the accuracy loss from quantization.
  - tag: qwen3:4b-instruct-2507-fp16
    family: qwen3
    size_b: 4.0
    variant: instruct
    quantization: fp16
    expected_vram_mb: 8100
    tier: 3

  # Newer model families of about the same size as tier 1.
  - tag: qwen3.5:4b-q4_K_M
    family: qwen3.5
    size_b: 4.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 3400
    tier: modern

  - tag: gemma4:e2b-it-q4_K_M
    family: gemma4
    size_b: 2.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 7200
    tier: modern
    notes: The download is 7.2 GB, far more than 2B suggests.

  - tag: gemma4:e4b-it-q4_K_M
    family: gemma4
    size_b: 4.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 9600
    tier: modern
    notes: The download is 9.6 GB.

  - tag: granite4.1:3b-q4_K_M
    family: granite
    size_b: 3.0
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 2100
    tier: modern

  - tag: ministral-3:3b
    family: mistral
    size_b: 3.0
    variant: instruct
    quantization: default
    expected_vram_mb: 3000
    tier: modern

  # Much larger models, as an upper bound on accuracy. The samples are sent to Ollama's cloud service.
  - tag: gpt-oss:20b-cloud
    family: gpt-oss
    size_b: 20.0
    variant: instruct
    tier: cloud
    cloud: true

  - tag: gpt-oss:120b-cloud
    family: gpt-oss
    size_b: 120.0
    variant: instruct
    tier: cloud
    cloud: true

  - tag: qwen3-coder:480b-cloud
    family: qwen3-coder
    size_b: 480.0
    variant: coder-tuned
    tier: cloud
    cloud: true

  - tag: deepseek-v3.1:671b-cloud
    family: deepseek
    size_b: 671.0
    variant: instruct
    tier: cloud
    cloud: true

  - tag: deepseek-v4-flash:cloud
    family: deepseek
    size_b: 284.0
    variant: instruct
    tier: cloud
    cloud: true
    notes: A mixture of experts; 13B parameters work on each token.

  - tag: deepseek-v4-pro:cloud
    family: deepseek
    size_b: 671.0
    variant: instruct
    tier: cloud
    cloud: true

  - tag: kimi-k2.6:cloud
    family: kimi
    size_b: 1000.0
    variant: instruct
    tier: cloud
    cloud: true

  # Fine-tunes published by third parties.
  - tag: igorls/gemma4-e4b-classifier:latest
    family: gemma4
    size_b: 7.5
    variant: classifier-tuned
    quantization: q4_K_M
    expected_vram_mb: 6000
    tier: community

  - tag: igorls/gemma4-e4b-classifier:Q8_0
    family: gemma4
    size_b: 7.5
    variant: classifier-tuned
    quantization: q8_0
    expected_vram_mb: 8000
    tier: community
    notes: A tight fit for an 8 GB card.

  - tag: igorls/gemma-4-E4B-it-heretic-GGUF:Q4_K_M
    family: gemma4
    size_b: 7.5
    variant: instruct
    quantization: q4_K_M
    expected_vram_mb: 6612
    tier: community

  # A tag that is often installed already.
  - tag: gemma4:e4b
    family: gemma4
    size_b: 4.0
    variant: instruct
    quantization: default
    expected_vram_mb: 4510
    tier: local
