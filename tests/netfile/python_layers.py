"""Python layers for the recorded nets. Real Caffe runs them too, on Python 3.6."""

import caffe
import numpy as np


class Counter(caffe.Layer):
    """A data layer."""

    def setup(self, bottom, top):
        self.calls = 10 * self.phase
        top[0].reshape(3, int(self.param_str))

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.calls += 1
        top[0].data[...] = np.sin(self.calls + np.arange(top[0].count)).reshape(top[0].data.shape)


class Given(caffe.Layer):
    """A data layer that leaves its top to the script."""

    def setup(self, bottom, top):
        top[0].reshape(3, 2)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        pass


class Gain(caffe.Layer):
    """It has a weight."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum(0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Halve(caffe.Layer):
    """It works in place."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        top[0].data[...] *= 0.5

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] *= 0.5


class Distance(caffe.Layer):
    """A loss that ignores its top's diff, as many do."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.gap = bottom[0].data - bottom[1].data
        top[0].data[...] = np.sum(self.gap**2) / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        assert list(propagate_down) == [True, False]
        bottom[0].diff[...] = self.gap / bottom[0].num


class EarlyLoss(caffe.Layer):
    """It writes its gradient in forward, and only for one of its bottoms."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        gap = bottom[0].data - bottom[1].data
        bottom[0].diff[...] = gap / len(gap)
        top[0].data[0] = np.sum(gap**2) / len(gap) / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] *= top[0].diff[0]


class Centre(caffe.Layer):
    """It keeps an array of its weight, and moves that by itself in backward."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.centre = self.blobs[0].data

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data - self.centre

    def backward(self, top, propagate_down, bottom):
        self.centre += 0.1 * top[0].data.mean(0)
        bottom[0].diff[...] = top[0].diff


class Spoil(caffe.Layer):
    """It writes to a bottom that a later layer reads."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        bottom[0].data[0] = 1

    def backward(self, top, propagate_down, bottom):
        pass
