"""A frame on a GPU: one graph, one copy in, one synchronisation, and the caption that the CPU gives."""

import gc
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from edgecap import Captioner
from edgecap.backends import batching, graph_pipeline, view
from edgecap.backends.tensorrt.decoder import TensorRtDecoder
from edgecap.errors import BackendError, FrameError, SettingError
from edgecap.view import LEAST_SIDE, measure
from support.engines import REGIONS, WIDTH, png, random_frame, tiny_engine, views
from support.gpus import EITHER, gpu_with_tensorrt, on_gpu
from support.models import random_features
from support.tensorrt_host import stand_in, tensorrt_gpu
from support.triton_host import interpreted_gpu

FRAMES = [random_frame(seed, 10 + 3 * seed, 70 - 2 * seed) for seed in range(11)]


def opened(backend="tensorrt", **options):
    return Captioner(tiny_engine("fp32"), backend=backend, max_words=3, **options)


def assert_as_on_cpu(captions, frames, color="rgb"):
    expected = [cpu.caption(frame, color) for cpu in [opened("cpu")] for frame in frames]
    assert captions == expected
    assert [each.score for each in captions] == pytest.approx([each.score for each in expected], abs=0.01)


@pytest.fixture(params=EITHER)
def captioner(request):
    with gpu_with_tensorrt(request.param), opened() as captioner:
        yield captioner


@pytest.mark.parametrize("kind", EITHER)
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_frames_of_any_size_alone_and_in_batches_get_the_cpus_captions(kind, backend):
    with gpu_with_tensorrt(kind), opened(backend) as captioner:
        first = captioner.caption(FRAMES[0])
        captions = [first, *captioner.caption_batch(FRAMES[1:4]), captioner.caption(FRAMES[4])]
        captions += captioner.caption_batch(FRAMES[5:])
    assert captioner.backend == backend and set(first.timings) == {"preprocess", "graph"}
    assert len(set(captions)) > 5
    assert_as_on_cpu(captions, FRAMES)


def test_the_triton_decoder_joins_the_graph():
    with interpreted_gpu() as gpu, stand_in(), opened("triton") as captioner:
        launches = gpu.triton_launches
        captions = [captioner.caption(FRAMES[0]), *captioner.caption_batch(FRAMES[1:3])]
        assert gpu.triton_launches > launches and "graph" in captions[0].timings
    assert_as_on_cpu(captions, FRAMES[:3])


def test_a_decoder_with_smaller_batches_takes_the_encoders_in_parts():
    with tensorrt_gpu(), mock.patch.object(TensorRtDecoder, "most_images", 2), opened() as captioner:
        assert_as_on_cpu(captioner.caption_batch(FRAMES[:7]), FRAMES[:7])


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_frame_costs_one_copy_one_launch_and_one_synchronisation(backend):
    def work_of(frame):
        gpu.calls.clear()
        captioner.caption(frame)
        return {name: n for name, n in gpu.calls.items() if not name.startswith(("cuCtx", "cuPointer"))}

    with tensorrt_gpu() as gpu, opened(backend) as captioner:
        replay = {"cuGraphLaunch": 1, "cuStreamSynchronize": 1}
        assert work_of(FRAMES[0]) == work_of(png(FRAMES[1])) == replay | {"cuMemcpyHtoDAsync": 1}
        assert work_of(gpu.array(FRAMES[2])) == replay | {"cuEventRecord": 1, "cuStreamWaitEvent": 1}


def judging(unclear=True):
    return Captioner(tiny_engine("fp32", LEAST_SIDE), backend="tensorrt", max_words=3, unclear=unclear)


@pytest.mark.parametrize("kind", EITHER)
def test_views_are_judged_as_on_the_host_wherever_the_frames_lie(kind):
    with gpu_with_tensorrt(kind), judging() as captioner:
        frames = [*views().values(), *map(on_gpu, views().values())]
        for captions in (list(map(captioner.caption, frames)), captioner.caption_batch(frames)):
            assert [caption.unclear for caption in captions] == [*views()] * 2
            assert all("graph" in caption.timings for caption in captions)


@pytest.mark.parametrize("wanted", [True, False])
def test_judging_a_view_costs_two_kernels_and_no_copy_or_synchronisation(wanted):
    with tensorrt_gpu() as gpu, judging(wanted) as captioner:
        gpu.calls.clear()
        assert captioner.caption(views()["dark"]).unclear == ("dark" if wanted else None)
        names = "cuLaunchKernel", "cuStreamSynchronize", "cuMemcpyDtoHAsync"
        assert [gpu.calls[name] for name in names] == [2 * wanted, 1, 0]
    assert not gpu.allocations


def test_a_gpu_that_measures_views_wrongly_is_refused():
    with tensorrt_gpu() as gpu, mock.patch.object(view, "measure", lambda pixels: measure(pixels // 2)):
        with pytest.raises(BackendError, match="judge the view"):
            judging()
        assert not gpu.allocations


def test_a_batch_is_one_launch_for_64_frames():
    frames = [FRAMES[index % 11] for index in range(100)]
    with tensorrt_gpu() as gpu, opened() as captioner:
        captioner.caption_batch(frames)
        gpu.calls.clear()
        captions = captioner.caption_batch(iter(frames))
        assert gpu.calls["cuGraphLaunch"] == gpu.calls["cuStreamSynchronize"] == 2
    assert_as_on_cpu(captions, frames)


def test_every_form_of_a_frame_gets_one_caption(captioner):
    frame = FRAMES[0]
    forms = [png(frame), Image.fromarray(frame), frame / 255, torch.from_numpy(frame).permute(2, 0, 1), on_gpu(frame)]
    forms += [on_gpu(np.float32(frame.transpose(2, 0, 1) / 255)), on_gpu(np.uint16(frame[::-1]) * 257, np.flipud)]
    assert_as_on_cpu([*map(captioner.caption, forms), *captioner.caption_batch(forms)], [frame] * 2 * len(forms))
    swapped = frame[..., ::-1]
    captions = captioner.caption_batch([swapped, on_gpu(swapped), swapped / 255, png(frame)], color="bgr")
    assert_as_on_cpu(captions, [frame] * 4)


def test_the_stream_of_a_frame_on_the_gpu_is_waited_for():
    class Packed:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            gpu.enqueue(stream, lambda: np.copyto(memory, FRAMES[1]))
            return memory.__dlpack__()

    with tensorrt_gpu() as gpu, opened() as captioner:
        memory = gpu.array(np.zeros_like(FRAMES[1])).memory
        captions = [captioner.caption(gpu.array(FRAMES[0], late=True)), captioner.caption(Packed())]
    assert_as_on_cpu(captions, FRAMES[:2])


@pytest.mark.gpu
def test_a_tensor_that_pytorch_is_still_writing_is_waited_for():
    with gpu_with_tensorrt("real"), opened() as captioner, torch.cuda.stream(torch.cuda.Stream()):
        source = torch.from_numpy(FRAMES[0]).cuda()
        frame = torch.zeros_like(source)
        torch.cuda._sleep(100_000_000)
        assert_as_on_cpu([captioner.caption(frame.copy_(source).permute(2, 0, 1))], FRAMES[:1])


def test_a_generator_may_reuse_its_buffer_on_the_host_or_the_gpu():
    def refilled(buffer, offered):
        for frame in frames:
            buffer[:] = frame
            yield offered

    frames = [random_frame(seed) for seed in range(5)]
    with tensorrt_gpu() as gpu, opened() as captioner:
        host, device = np.empty_like(frames[0]), gpu.array(frames[0])
        assert_as_on_cpu(captioner.caption_batch(refilled(host, host)), frames)
        assert_as_on_cpu(captioner.caption_batch(refilled(device.memory, device)), frames)


def test_bad_frames_get_one_line_and_spoil_nothing(captioner):
    for frame, problem in [(np.zeros((4, 4, 2), np.uint8), "channels"), (np.full((4, 4, 3), np.nan), "nan")]:
        for given in (frame, on_gpu(frame)):
            with pytest.raises(FrameError, match=problem):
                captioner.caption(given)
    with pytest.raises(SettingError, match="color"):
        captioner.caption(FRAMES[0], "yuv")
    assert_as_on_cpu([captioner.caption(FRAMES[0])], FRAMES[:1])


def test_an_array_on_another_gpu_is_an_error_that_names_both():
    with tensorrt_gpu(count=2) as gpu, opened() as captioner:
        with pytest.raises(FrameError, match=r"GPU 1.*GPU 0"):
            captioner.caption(gpu.array(FRAMES[0], device=1))
        with pytest.raises(FrameError, match=r"GPU 1.*GPU 0"):
            captioner.decode(gpu.array(random_features(3, WIDTH), device=1))
        with opened(device=1) as other:
            assert_as_on_cpu([other.caption(gpu.array(FRAMES[0], device=1))], FRAMES[:1])


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_encoder_that_overflows_on_one_frame_gives_an_error_and_never_words(backend, bad):
    def spoil(outputs, half):
        if "features" in outputs:
            outputs["features"][0, REGIONS - 1, 3] = bad

    with tensorrt_gpu() as gpu, opened(backend) as captioner:
        with mock.patch.object(gpu.tensorrt, "spoil", spoil), pytest.raises(BackendError, match="NaN"):
            captioner.caption(FRAMES[0])
        assert_as_on_cpu([captioner.caption(FRAMES[0])], FRAMES[:1])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_features_on_the_gpu_are_taken_in_any_type(captioner, dtype):
    features = np.ceil(random_features(5, WIDTH)).astype(dtype)
    cpu = opened("cpu")
    assert captioner.decode(on_gpu(features[None])).score == pytest.approx(cpu.decode(features).score, abs=0.01)
    assert captioner.decode(on_gpu(features[2])).score == pytest.approx(cpu.decode(features[2]).score, abs=0.01)


def test_bad_features_on_the_gpu_get_one_line(captioner):
    with pytest.raises(FrameError, match="24 wide, and these are 5"):
        captioner.decode(on_gpu(np.ones((3, 5), np.float32)))
    with pytest.raises(FrameError, match="NaN or infinity"):
        captioner.decode(on_gpu(np.full((3, WIDTH), np.inf, np.float32)))
    for use in (opened("cpu").decode, opened("cpu").caption):
        with pytest.raises(FrameError, match=r"cpu back end cannot read .* on a GPU"):
            use(on_gpu(np.ones((3, WIDTH), np.float32)))


def test_memory_stays_flat_while_frame_sizes_vary():
    with tensorrt_gpu() as gpu, opened() as captioner:
        held = dict(gpu.allocations), len(gpu.objects)
        for size in range(5, 60):
            captioner.caption(random_frame(size, size, 300 - size))
        assert (gpu.allocations, len(gpu.objects)) == held


def test_large_frames_are_staged_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(graph_pipeline, "_LARGEST_UPLOAD", 1 << 20)
    monkeypatch.setattr(batching, "_MOST_BYTES", 1 << 20)
    frames = [random_frame(0, 1000, 1000), *(random_frame(seed, 500, 500) for seed in range(6))]
    with tensorrt_gpu() as gpu, opened() as captioner:
        assert_as_on_cpu(captioner.caption_batch(frames), frames)
        assert max(size for size, _ in gpu.allocations.values()) == 2 << 20


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
@pytest.mark.parametrize("closing", [True, False])
def test_a_captioner_that_is_closed_or_dropped_frees_the_gpu(backend, closing):
    with tensorrt_gpu() as gpu:
        captioner = opened(backend)
        captioner.caption_batch(FRAMES[:2])
        if closing:
            captioner.close()
        else:
            del captioner
            gc.collect()
        assert not gpu.allocations and list(gpu.objects) == [1] and not gpu.tensorrt.contexts


def test_running_out_of_memory_at_any_point_is_a_clear_error_and_leaks_nothing():
    with tensorrt_gpu() as gpu:
        allocate, failures = type(gpu)._cuMemAlloc, 0

        def limited(self, size):
            self.memory = 1 << 32 if self.calls["cuMemAlloc"] + self.calls["cuMemHostAlloc"] <= failures else 0
            return allocate(self, size)

        with mock.patch.object(type(gpu), "_cuMemAlloc", limited):
            while True:
                gpu.calls.clear()
                try:
                    opened().close()
                    break
                except BackendError as error:
                    assert "out of memory" in str(error)
                    assert not gpu.allocations and list(gpu.objects) == [1]
                failures += 1
        assert failures > 20


def test_a_batch_that_does_not_fit_runs_in_smaller_ones(caplog):
    with tensorrt_gpu() as gpu, opened() as captioner:
        captioner.caption_batch(FRAMES[:2])
        gpu.memory = sum(size for size, _ in gpu.allocations.values())
        assert_as_on_cpu(captioner.caption_batch(FRAMES), FRAMES)
    assert "out of memory" in caplog.text


@pytest.mark.parametrize("kind", EITHER)
def test_threads_share_two_captioners_without_mixing_their_words(kind):
    def work(index):
        captioner = (one, other)[index % 2]
        return captioner.caption(FRAMES[index]) if index % 3 else captioner.caption_batch([FRAMES[index]] * 2)[1]

    with gpu_with_tensorrt(kind), opened("cuda") as one, opened() as other, ThreadPoolExecutor(4) as pool:
        assert_as_on_cpu(list(pool.map(work, range(len(FRAMES)))), FRAMES)


def test_a_cameras_padding_channel_is_not_taken_for_alpha(captioner):
    padded = [np.dstack([frame, np.zeros_like(frame[..., 0])]) for frame in FRAMES[:3]]
    assert_as_on_cpu([captioner.caption(frame) for frame in padded], FRAMES[:3])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton", "tensorrt"])
def test_processes_share_the_gpu_with_other_work_without_deadlock_or_wrong_words(backend):
    with gpu_with_tensorrt("real"), opened(backend) as captioner, multiprocessing.get_context("spawn").Pool(3) as pool:
        pending = pool.map_async(captioner.caption, FRAMES * 4, chunksize=len(FRAMES))
        matrix, deadline = torch.rand(8192, 8192, device="cuda"), time.monotonic() + 600
        while not pending.ready() and time.monotonic() < deadline:
            (matrix @ matrix).sum().item()
        assert_as_on_cpu(pending.get(timeout=0), FRAMES * 4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_a_fork_the_child_is_told_to_spawn_and_the_parent_goes_on(captioner):
    if (child := os.fork()) == 0:
        try:
            captioner.caption(FRAMES[0])
        except BackendError as error:
            captioner.close()
            os._exit(0 if "`spawn`" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_as_on_cpu([captioner.caption(FRAMES[0])], FRAMES[:1])
