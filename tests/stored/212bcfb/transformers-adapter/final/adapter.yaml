base: /tmp/optimist-samples/run
base_fingerprint: 1a88d1f9fa27a192a5ddb7b0
lora:
  alpha: 16.0
  dropout: 0.0
  head: false
  key: false
  mlp: false
  projection: false
  query: true
  r: 2
  value: true
peft:
  fan_in_fan_out: false
  lora_alpha: 16.0
  lora_dropout: 0.0
  r: 2
  target_modules:
  - model.layers.0.self_attn.q_proj
  - model.layers.0.self_attn.v_proj
quantize: null
