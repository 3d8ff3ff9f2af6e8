# A causal Wan 2.1 1.3B. Run it with --task.stage diffusion first, then with that run's final/ as --task.student.
# Self-Forcing distils from the 14B: add it as --task.teacher, and this model as --task.critic.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: Distill
  init_args:
    model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    cache: cache/latents
    critic_always: true
    causal: {enabled: true, chunk: 3}
    samples: {count: 2, every: 500}
output_dir: runs/self_forcing
precision: bf16
loader_workers: 4
deepspeed: zero3_offload
max_steps: 3000
global_batch_size: 64
optimizer: {lr: 1.0e-5, betas: [0.0, 0.999]}
networks:
  student: {ema_decay: 0.99}
