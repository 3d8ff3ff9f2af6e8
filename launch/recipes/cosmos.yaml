# Image to world on Cosmos-Predict2 2B, every weight, with the settings of NVIDIA's post-training example.
# Add --task.data, and check the memory with `dstrainer plan` first. The real weights have not been tried.
task:
  class_path: VideoFlow
  init_args:
    model: nvidia/Cosmos-Predict2-2B-Video2World
    conditioning: first_frame
    num_frames: 93
    height: 704
    width: 1280
    # The square root of its 24 latent frames. For a Text2Image model it is 1.
    shift: 4.9
    prompt_dropout: 0.2
    cache: cache/latents
    offload_encoders: true
    clips: {frames: rate, fps: 16}
    # The pipeline's guidance_scale of 7, which it counts from the conditional prediction.
    samples: {steps: 35, guidance: 8}
output_dir: runs/cosmos
precision: bf16
loader_workers: 4
deepspeed: zero3_offload
max_steps: 1000
global_batch_size: 8
optimizer: {lr: 2.6e-5, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {name: linear}
