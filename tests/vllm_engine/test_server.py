"""Real servers on 127.0.0.1."""

import re
import threading
import time

import filtered
import harness
import launch
import lightning as L
import pytest
import requests
import tracking
from serving import PROCESSED, serve
from tracking import LORA, assert_tracks

from lightning_grpo import EngineError, Sampling
from lightning_grpo.cli import run as command
from lightning_grpo.rollout import VLLMServerRollout


class Restart(L.Callback):
    """Kills the server after it has been given the third step's weights."""

    def __init__(self, server):
        self.server = server

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 2:
            module._run.step.collector.sync(module._run.step.updater.metrics)
            self.server.kill()
            self.server.start()


def track(folder, url, strategy, lora, lag=0):
    options = dict(trainer=launch.spread(strategy), lora=lora, batch_size=1, steps=3 + lag, max_staleness=lag)
    return tracking.gaps(tracking.train(folder, VLLMServerRollout(url), **options), folder, lora, lag=lag)


class TestAdapters:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder, tmp_path_factory):
        with serve(folder, tmp_path_factory.mktemp("log") / "server.log", *PROCESSED, "--enable-lora") as server:
            yield server

    def test_only_the_adapter_travels_and_a_restarted_server_gets_it_again(self, folder, server, tmp_path):
        run = tracking.train(folder, VLLMServerRollout(server.url, tmp_path), lora=LORA, callbacks=[Restart(server)])
        assert_tracks(tracking.gaps(run, folder, LORA))
        assert len(requests.get(f"{server.url}/v1/models", timeout=30).json()["data"]) == 1
        assert not list(tmp_path.iterdir())

    @pytest.mark.parametrize("name", filtered.FILTERS)
    def test_the_gradient_is_that_of_the_filtered_distribution(self, folder, server, tmp_path, name):
        rollout = VLLMServerRollout(server.url, tmp_path)
        error, gap, counted = tracking.filtered_errors(folder, rollout, filtered.FILTERS[name], lora=LORA)
        assert error < 1e-3 and gap < 1e-4
        assert counted > 0 or name == "top_p"  # whose sets are all longer than the server's list

    @pytest.mark.parametrize("lag", [0, 2])
    def test_two_ddp_ranks(self, folder, server, tmp_path, lag):
        for found in launch.results(track, tmp_path, folder, server.url, "ddp", LORA, lag):
            assert_tracks(found)

    def test_ctrl_c_leaves_no_request_and_no_adapter(self, folder, server):
        def running():
            metrics = requests.get(f"{server.url}/metrics", timeout=30).text
            return float(re.search(r"^vllm:num_requests_running\S* (\S+)", metrics, re.MULTILINE)[1])

        def until(holds):
            assert any(holds() or time.sleep(0.05) for _ in range(200))

        class Interrupt(L.Callback):
            def on_train_batch_start(self, trainer, module, *_):
                module.sampling = Sampling(64, 300) if trainer.global_step else module.sampling

            def on_train_batch_end(self, trainer, *_):
                if trainer.global_step == 2:
                    until(lambda: running() > 4)
                    raise KeyboardInterrupt

        rollout = VLLMServerRollout(server.url)
        with pytest.raises(SystemExit):
            tracking.train(folder, rollout, steps=9, lora=LORA, max_staleness=1, callbacks=[Interrupt()])
        until(lambda: not running())
        assert len(requests.get(f"{server.url}/v1/models", timeout=30).json()["data"]) == 1
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("lightning_grpo ")]

    def test_another_model_is_refused_with_the_command(self, server, tmp_path):
        other = tracking.save_text_model(tmp_path)
        with pytest.raises(EngineError, match=f"serves .*, not {other}.*vllm serve {other} --host 127.0.0.1"):
            tracking.train(other, VLLMServerRollout(server.url))

    def test_an_unknown_setting_is_an_error(self, folder, server):
        with pytest.raises(ValueError, match="sampling_kwargs has no_such_thing"):
            tracking.train(folder, VLLMServerRollout(server.url, sampling_kwargs={"no_such_thing": 1}))

    def test_the_example_yaml(self, folder, server, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        example = launch.SUPPORT.parents[1] / "examples" / "vllm_server.yaml"
        cli = command(["fit", f"--config={example}", *harness.shrink(folder), f"--model.rollout.url={server.url}"])
        assert cli.trainer.callback_metrics["train/reward"] >= 0
        assert isinstance(cli.model.rollout, VLLMServerRollout)


class TestFullWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder, tmp_path_factory):
        flags = "--weight-transfer-config", '{"backend": "nccl"}', "--worker-extension-cls", "cpu_transfer.Extension"
        with serve(folder, tmp_path_factory.mktemp("log") / "server.log", *PROCESSED, *flags) as server:
            yield server

    def test_a_tied_head_a_restart_and_a_resume(self, folder, server, tmp_path):
        run = tracking.train(folder, VLLMServerRollout(server.url), callbacks=[Restart(server)])
        assert_tracks(tracking.gaps(run, folder))
        run.trainer.save_checkpoint(tmp_path / "three.ckpt")
        resumed = tracking.train(folder, VLLMServerRollout(server.url), steps=4, ckpt_path=tmp_path / "three.ckpt")
        assert_tracks(tracking.gaps(resumed, folder))

    @pytest.mark.parametrize("strategy", ["single", "fsdp"])
    def test_each_rollout_is_drawn_by_the_weights_of_two_steps_before(self, folder, server, tmp_path, strategy):
        ranks = 1 if strategy == "single" else 2
        for found in launch.results(track, tmp_path, folder, server.url, strategy, None, 2, ranks=ranks):
            assert_tracks(found)

    def test_two_fsdp_ranks_and_two_servers(self, folder, server, tmp_path):
        with serve(folder, tmp_path / "second.log", *PROCESSED) as second:
            for found in launch.results(track, tmp_path, folder, [server.url, second.url], "fsdp", None):
                assert_tracks(found)
        assert "POST /v1/completions" in second.log.read_text()

    def test_the_weight_transfer_routes(self, folder, server, tmp_path):
        assert_tracks(*launch.results(transfer, tmp_path, folder, server.url, ranks=1))
        assert server.log.read_text().count("POST /update_weights") == 3

    def test_the_guard_fires_when_the_sync_is_disabled(self, folder, server):
        class Stale(VLLMServerRollout):
            def sync(self):
                if self._sync.count == 0:
                    super().sync()

        with pytest.raises(EngineError, match="weights may be stale"):
            tracking.train(folder, Stale(server.url))


def transfer(folder, url):
    import cpu_transfer  # noqa: F401

    return tracking.gaps(tracking.train(folder, VLLMServerRollout(url, weight_transfer="nccl", retries=0)), folder)


def test_a_vision_language_model(vlm, tmp_path):
    folder, rows = vlm
    with serve(folder, tmp_path / "server.log", *PROCESSED, "--enable-scale-out") as server:
        run = tracking.train(folder, VLLMServerRollout(server.url, retries=0), rows)
        lagged = tracking.train(folder, VLLMServerRollout(server.url, retries=0), rows, steps=4, max_staleness=1)
    assert_tracks(tracking.gaps(run, folder, rows=rows))
    assert_tracks(tracking.gaps(lagged, folder, rows=rows, lag=1))


def test_a_server_without_the_routes_or_the_right_log_probs_is_refused(folder, tmp_path):
    with serve(folder, tmp_path / "server.log", switches={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        with pytest.raises(EngineError, match=r"lacks the routes.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve"):
            tracking.train(folder, VLLMServerRollout(server.url), lora=LORA)
        with pytest.raises(EngineError, match=r"leaves the temperature out.*--logprobs-mode processed_logprobs"):
            tracking.train(folder, VLLMServerRollout(server.url))
