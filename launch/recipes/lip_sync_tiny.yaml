# The first stage of lip sync, on faces that open their mouths at a tone.
# Runs on a CPU after: dstrainer demo-data demo
task:
  class_path: Distill
  init_args:
    model: demo/wan
    data: demo/speakers-train.txt
    val_data: demo/speakers-val.txt
    cache: demo/cache
    num_frames: 17
    height: 32
    width: 32
    text_length: 8
    stage: diffusion
    student_times: [0.999, 0.769]
    lip_sync:
      enabled: true
      encoder: demo/wav2vec2
      features: all
    samples:
      count: 1
output_dir: runs/lip_sync_tiny
max_steps: 300
global_batch_size: 4
micro_batch_size: 4
precision: fp32
gradient_checkpointing: false
log_every: 10
optimizer:
  lr: 3.0e-3
schedule:
  name: cosine
  warmup_steps: 15
  min_ratio: 0.1
validation:
  at_start: true
