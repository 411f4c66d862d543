base: /tmp/st13/Qwen3-0.6B
base_fingerprint: 09e564e41a4b4074fafb63ca
lora:
  alpha: 16.0
  dropout: 0.0
  head: false
  key: false
  mlp: true
  projection: false
  query: true
  r: 2
  value: true
quantize: null
