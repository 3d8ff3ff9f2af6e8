# Motion codes, with DisMo's settings.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: Motion
  init_args:
    model: facebook/dinov2-with-registers-large
    vae: madebyollin/taesd
    extractor: {width: 1024, depth: 20, heads: 16}
    code_norm: true
    generator_trained_blocks: 2
    samples: {count: 2, every: 5000}
output_dir: runs/motion
precision: bf16
loader_workers: 4
max_steps: 500000
global_batch_size: 32
micro_batch_size: 4
max_grad_norm: 1.0
optimizer: {lr: 5.0e-5, betas: [0.9, 0.99], weight_decay: 0.01}
schedule: {name: cosine, warmup_steps: 10000}
ema: {decay: 0.9999}
checkpoint: {every: 5000}
