<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-pytorch-checkpoint">
    <comment>PyTorch checkpoint</comment>
    <icon name="ckptscope"/>
    <glob pattern="*.pth"/>
    <glob pattern="*.pt"/>
    <glob pattern="*.ckpt"/>
  </mime-type>
  <mime-type type="application/x-safetensors">
    <comment>safetensors weights</comment>
    <icon name="ckptscope"/>
    <glob pattern="*.safetensors"/>
  </mime-type>
</mime-info>
