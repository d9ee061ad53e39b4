# redet-re50-dota: ReDet with ReResNet-50 on DOTA v1.0, one scale, 12 epochs. It needs a GPU.
# Follows MMRotate 0.3's redet_re50_refpn_1x_dota_le90, at the authors' batch of 8 and learning rate of 0.01.
# Expect about 76 mAP from the test server: MMRotate reports 76.68 and the paper 76.25. It has not been run here.
# It fetches the authors' ImageNet backbone, re_resnet50_c8_batch256-25b16846.pth, and stops if it cannot.
# It trains on val too, so the local score is no measure of accuracy: submit results/submission/test.zip.
data: {source: dota-v1.0}
splits: {train: [train, val], score: [val], predict: [test]}
model: {name: redet, backbone: re_resnet50, pretrained: true, reference: true, angle_stds: [1.0, 0.5]}
train: {epochs: 12, batch_size: 8, lr: 0.01}
predict: {merge: official}
