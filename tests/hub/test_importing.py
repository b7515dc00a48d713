"""A process's first import and first call."""

USE = """
        def use(package):
            x, weight = torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[10.0, 1]], requires_grad=True)
            pool = torch.zeros(1, 1, 1)
            out, _ = package.causal_conv1d_fn(x, weight, None, None, pool, True, pool.clone())
            assert out.tolist() == [[[1, 12, 23]]]
            assert torch.autograd.grad(out.sum(), weight)[0].tolist() == [[3, 6]]
            with torch.no_grad():
                assert package.causal_conv1d_update(x, pool, weight).tolist() == [[[1, 12, 23]]]
            assert pool.item() == 3 and pool._version > 0

        def use_op(package):
            x = torch.ones(1, 1, 2)
            out, _ = package._ops.ops.conv(x, x[0], None, None, None, None, None, 0, 1)
            assert out.tolist() == [[[1, 2]]]
"""


def test_threads_may_make_the_first_call_together(in_new_process, device):
    stderr = in_new_process(f"""
        import concurrent.futures, threading, time, warnings
        kernel, x, barrier = load(), torch.ones(1, 1, 2, device="{device}"), threading.Barrier(8)
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "causal_conv1d uses its slower")
        # Holds a thread in the middle of a registration, so that the others catch up.
        impl = torch.library.Library.impl
        torch.library.Library.impl = lambda *given: time.sleep(0.02) or impl(*given)

        def first_call(index):
            barrier.wait()
            if index % 4 == 0:
                kernel.backend_for(x.device)
            return kernel.causal_conv1d_fn(x, x[0]).tolist()

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(first_call, range(8))) == [[[[1, 2]]]] * 8
    """)
    assert "registered" not in stderr


def test_an_alias_and_a_second_import(in_new_process):
    stderr = in_new_process(f"""{USE}
        import gc, importlib, pkgutil
        kernel = sys.modules["causal_conv1d"] = load()
        for module in pkgutil.iter_modules(kernel.__path__):
            if not module.name.startswith("_"):
                importlib.import_module("causal_conv1d." + module.name)
        from causal_conv1d.engines import sglang, vllm
        assert vllm._functions is sglang._common._functions is kernel._functions
        # A public module takes the private ones from the package, or the alias loads them again.
        assert not [name for name in sys.modules if name.startswith("causal_conv1d._")]
        from causal_conv1d.cpp_functions import causal_conv1d_fwd_function
        x = torch.ones(1, 1, 2)
        assert causal_conv1d_fwd_function(x, x[0], None, None, None, None, False).sum() == 3
        use(sys.modules["causal_conv1d.causal_conv1d_interface"])

        backend = kernel.backend_for("cpu")
        for _ in range(2):
            for name in [name for name in sys.modules if "causal_conv1d" in name]:
                del sys.modules[name]
            kernel = load()
            gc.collect()
            assert kernel.backend_for("cpu") == backend
            use(kernel)
            use_op(kernel)
    """)
    assert "registered" not in stderr


def test_each_private_function_of_torch_may_be_missing(in_new_process):
    """Torch needs some of them itself, so each is missing only while the package binds it."""
    in_new_process(f"""{USE}
        import pkgutil, re
        from unittest import mock
        source = pathlib.Path(load()._core.modes.__file__).read_text()
        paths = set(re.findall(r'_private\\(\\s*"([\\w.]+)"', source))
        assert len(paths) > 8
        for path in [*paths, "autograd.forward_ad._current_level"]:
            for name in [name for name in sys.modules if "causal_conv1d" in name]:
                del sys.modules[name]
            owner, _, name = ("torch." + path).rpartition(".")
            owner = pkgutil.resolve_name(owner)
            if name in vars(owner):
                with mock.patch.object(owner, name):
                    delattr(owner, name)
                    kernel = load()
                    setattr(owner, name, None)
                use(kernel)
                if re.search("functorch_transforms|_is_tracing|len_torch_dispatch", name):
                    with torch.profiler.profile() as profile:
                        use(kernel)
                    assert any(event.name.endswith("::conv") for event in profile.events()), name
    """)
