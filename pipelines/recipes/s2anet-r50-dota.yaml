# s2anet-r50-dota: S2A-Net with ResNet-50 on DOTA v1.0, one scale, 12 epochs. It needs a GPU.
# Follows MMRotate 0.3's s2anet_r50_fpn_1x_dota_le135, with its learning rate scaled to a batch of 8.
# Expect about 74 mAP from the test server: MMRotate reports 73.91 and the paper 74.12. It has not been run here.
# It trains on val too, so the local score is no measure of accuracy: submit results/submission/test.zip.
data: {source: dota-v1.0}
splits: {train: [train, val], score: [val], predict: [test]}
model: {backbone: resnet50.tv_in1k, pretrained: true}
train: {epochs: 12, batch_size: 8, lr: 0.01}
predict: {merge: official}
