# A 2x upsampler for the latents of Wan 2.2 5B, with VideoX-Fun's settings.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: LatentUpsampler
  init_args:
    model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
    scale: 2
    channels: 512
    vae_precision: bf16
    degradations: [1, 4]
    clips: {stride: 4, aspect_buckets: true, random_start: true}
    samples: {count: 2}
output_dir: runs/upsampler
precision: bf16
loader_workers: 4
max_steps: 20000
global_batch_size: 8
optimizer: {lr: 1.0e-4, weight_decay: 0.01}
schedule: {warmup_steps: 100}
# So that --init_from takes an upsampler of another scale.
init: {allow: [misshapen]}
