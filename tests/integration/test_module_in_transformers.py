"""`CausalConv1d` as a new layer of a pretrained model."""

import transformers


def test_from_pretrained_initialises_a_module_that_the_checkpoint_lacks(kernel, tmp_path):
    class WithConv(transformers.GPT2Model):
        def __init__(self, config):
            super().__init__(config)
            self.conv = kernel.CausalConv1d(1024)

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    conv = WithConv.from_pretrained(tmp_path).conv
    assert 0.9 < conv.weight.std() / config.initializer_range < 1.1
    assert not conv.bias.any()
