base: /tmp/st13/by-Gemma
base_fingerprint: 736c72e7e9f6312b85d6f9f8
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
