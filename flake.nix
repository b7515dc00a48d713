{
  description = "Causal depthwise 1-D convolution for CUDA, ROCm and CPU";

  inputs.kernel-builder.url = "github:huggingface/kernels";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
      pythonCheckInputs = packages: [ packages.hypothesis ];
    };
}
