"""What the reader knows about other libraries' code, which it trusts in place of reading it."""

import inspect
from collections.abc import Collection, Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

# Their functions are either known by name or called as they are.
_NOT_READ = ("torch.", "fusewire.ops", "fusewire.patching", "logging", "warnings", "copy", "inspect")
_KNOWN = ("torch.", "transformers.", "peft.", "bitsandbytes.")
_READING = ("forward", "named_", "parameters", "buffers", "modules", "children", "get_", "keys", "values", "items")
_CONTAINERS = ("torch.nn.modules.module", "torch.nn.modules.container")
ROUTER_LOGITS = "router_logits"
CACHE_KEYWORDS = ("cache", "past_key_values")


def _is(function: object, library: str, name: str) -> bool:
    """By its code, since a wrapper takes the name of what it wraps."""
    is_function = isinstance(function, FunctionType) and function.__code__.co_name == name
    return is_function and function.__globals__.get("__name__", "").partition(".")[0] == library  # type: ignore[attr-defined]


def names_in_forward(module: nn.Module) -> set[str]:
    """The globals and attributes that its forward names, inside any decorators."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set() if code is None else set(code.co_names)


def has_genuine_forward(kind: type) -> bool:
    """Whether its forward is written in its library, beside one of its classes. So must any wrappers around it be."""
    function: Any = kind.forward  # type: ignore[attr-defined]
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        wrapper, function, wrappers_home = function, inner, home.partition(".")[0]
        home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
        if wrappers_home not in (home.partition(".")[0], "kernels") and not _is(wrapper, "torch", "decorate_context"):
            return False
    return home.startswith(_KNOWN) and any(base.__module__ == home for base in kind.__mro__)


def may_read_function(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    # A subclass may call its base's forward by name, as in `nn.LayerNorm.forward(self, x)`.
    return _is(function, "torch", "forward") or not function.__globals__.get("__name__", "").startswith(_NOT_READ)


def may_read_method(method: MethodType) -> bool:
    is_general = getattr(method, "__module__", "") in _CONTAINERS and method.__name__ != "forward"
    return isinstance(method.__self__, nn.Module) and isinstance(method.__func__, FunctionType) and not is_general


def changes_its_module(method: Any) -> bool:
    """One of the methods that every module or container has, such as `eval` or `append`, but for those that read."""
    return getattr(method, "__module__", "") in _CONTAINERS and not method.__name__.startswith(_READING)


def has_code(function: FunctionType, code: object) -> bool:
    """A notebook's autoreload replaces a function's code. The compiler has its own guard on that."""
    return torch.compiler.is_dynamo_compiling() or function.__code__ is code


def holds_settings(value: object) -> bool:
    """A module or a transformers config, whose attributes a forward is not expected to change unseen."""
    return isinstance(value, nn.Module) or any(b.__name__.lower() == "pretrainedconfig" for b in type(value).__mro__)


def only_checkpoints(function: object) -> bool:
    """Whether all of its wrappers are known to leave the module as it is."""
    inner = getattr(function, "__wrapped__", None)
    is_known = _is(function, "transformers", "forward_with_checkpointing") or renamed_keyword(function) is not None
    return inner is None or (is_known and only_checkpoints(inner))


def is_chunking(function: object) -> bool:
    """transformers' helper, which with a chunk size of 0 only calls the method that it is given."""
    return _is(function, "transformers", "apply_chunking_to_forward")


def renamed_keyword(function: Any) -> str | None:
    """For the wrapper of transformers' `deprecate_kwarg`, the one keyword on which it acts."""
    return (
        inspect.getclosurevars(function).nonlocals.get("old_name")
        if _is(function, "transformers", "wrapped_func")
        else None
    )


def switches_kernels(function: object) -> bool:
    """The wrapper with which the `kernels` package routes a module's functions to those of its hub."""
    return _is(function, "kernels", "new_forward") and hasattr(function, "__wrapped__")


def uses_own_functions(module: nn.Module) -> bool:
    return all("forward" not in vars(stand_in) for stand_in in vars(module).get("_kernel_funcs", {}).values())


def function_behind(callee: object) -> Any:
    """The `kernels` package makes a module of a function, which calls it unless a hub kernel is switched on."""
    forward = vars(type(callee)).get("forward")
    if isinstance(callee, nn.Module) and _is(forward, "kernels", "forward"):
        return inspect.getclosurevars(forward).nonlocals.get("func")  # type: ignore[arg-type]
    return callee


def picks_attention(method: object) -> bool:
    """transformers' lookup of the attention function that a config names."""
    return isinstance(method, MethodType) and _is(method.__func__, "transformers", "get_interface")


def is_attention_processor(value: object) -> bool:
    """The plain object to which an attention layer of diffusers hands its work."""
    return _is(vars(type(value)).get("__call__"), "diffusers", "__call__") and "Processor" in type(value).__name__


def makes_activations(table: object) -> bool:
    """transformers' `ACT2FN`, which answers each lookup with a new module."""
    return type(table).__name__ == "ClassInstantier" and is_from_transformers(table)


def experts_interface_of(module: nn.Module) -> Any:
    """For a layer of experts whose forward is transformers' choice among implementations, the table of those."""
    forward = inspect.getattr_static(type(module), "forward")  # A scripted module's cannot be read from its class.
    is_wrapper = _is(forward, "transformers", "forward") and "experts_interface" in forward.__code__.co_freevars
    return inspect.getclosurevars(forward).nonlocals["experts_interface"] if is_wrapper else None


def routes_each_token(module: nn.Module) -> bool:
    """One of transformers' sparse MLPs, as it comes. Generation needs them to treat each token on its own."""
    inside = list(module.modules())
    is_known = all(type(each).__module__.startswith(("transformers.", "torch.nn.", "peft.")) for each in inside)
    return is_known and any(experts_interface_of(each) is not None for each in inside)


def groups_experts(function: object) -> bool:
    """transformers' implementations that compute a mixture of experts from the layer's weights and flags alone."""
    names = "grouped_mm", "batched_mm", "auto"  # On a GPU, `generate` switches from the first to the second.
    return any(_is(function, "transformers", f"{name}_experts_forward") for name in names)


def is_zero3s_linear(function: object) -> bool:
    """ZeRO-3 puts it in the place of `F.linear` for the whole process. It computes the same."""
    return _is(function, "deepspeed", "zero3_linear_wrap")


def is_sdpa(function: object) -> bool:
    """transformers' default attention function, which hands its mask to torch's."""
    return _is(function, "transformers", "sdpa_attention_forward")


def is_flash(function: object) -> bool:
    """transformers' way to FlashAttention, from its own package or from the hub."""
    return _is(function, "transformers", "flash_attention_forward") and inner_flash(function) is not None


def inner_flash(function: Any) -> Any:
    """None if it has been replaced, as for sequence parallelism."""
    inner = function.__globals__.get("_flash_attention_forward")
    return inner if _is(inner, "transformers", "_flash_attention_forward") else None


def is_flex(function: object) -> bool:
    return _is(function, "transformers", "flex_attention_forward")


def is_eager(function: object) -> bool:
    """The attention that each of transformers' models spells out for itself."""
    return _is(function, "transformers", "eager_attention_forward")


def generates_with_a_cache(owner: Any) -> bool:
    """Whether this stack of blocks is a causal language model's. No position of one depends on a later one."""
    config, forward = owner.config, inspect.unwrap(type(owner).forward)
    is_causal = getattr(config, "is_decoder", True) and getattr(config, "is_causal", True)
    has_cache = hasattr(config, "use_cache") or "use_cache" in forward.__code__.co_varnames
    return has_cache and is_causal and not getattr(config, "is_encoder_decoder", False)


def is_from_transformers(value: object) -> bool:
    """A user's subclass is not. FSDP2's, which only adds methods, is."""
    kinds = [kind for kind in type(value).__mro__ if not kind.__name__.startswith("FSDP")]
    return kinds[0].__module__.startswith("transformers.")


def only_places_tensors(module: nn.Module) -> bool:
    """Whether its forward is that of accelerate's hook for a device map, around the one that it had."""
    own = vars(module)
    wrapper, hook = getattr(own.get("forward"), "func", None), type(own.get("_hf_hook"))
    is_accelerates = _is(wrapper, "accelerate", "new_forward") and hook.__module__ == "accelerate.hooks"
    inner = getattr(own.get("_old_forward"), "__func__", None)
    is_usual = inner is type(module).forward or _is(inner, "fusewire", "fused")
    return is_accelerates and hook.__name__ == "AlignDevicesHook" and is_usual


def is_cache(kind: object) -> bool:
    """Some families have a class of their own that is no subclass of `Cache`."""
    return isinstance(kind, type) and any(
        b.__name__.endswith("Cache") and b.__module__.startswith("transformers.") for b in kind.__mro__
    )


def is_fresh_cache(cache: Any) -> bool:
    """The cache that a model makes for itself unless it is told `use_cache=False`."""
    is_plain = type(cache).__name__ == "DynamicCache" and not cache.offloading
    return is_plain and not any(map(_holds_tensors, cache.layers))


def shares_keys_through_its_cache(module: nn.Module) -> bool:
    """As Gemma 4's attention does in transformers 5.5.0. Even a new cache then changes what it computes."""
    return "shared_layers" in names_in_forward(module)


def _holds_tensors(layer: Any) -> bool:
    """A recurrent layer keeps its states in dictionaries."""
    values = [item for value in vars(layer).values() for item in (value.values() if type(value) is dict else [value])]
    return any(isinstance(value, torch.Tensor) and value.ndim > 1 for value in values)


def builds_plain_masks(builder: Any, attention: object) -> bool:
    """Whether this builder, its helpers and the dense form that it gives this attention are transformers' own."""
    if attention not in ("sdpa", "eager") or not _is_all_transformers(builder):
        return False
    function = inspect.unwrap(builder)
    names = function.__globals__
    helpers = [each for name in function.__code__.co_names if isinstance(each := names.get(name), FunctionType)]
    form = names.get("ALL_MASK_ATTENTION_FUNCTIONS", {}).get(attention)
    is_dense = _is(inspect.unwrap(form), "transformers", f"{attention}_mask")
    return is_dense and all(map(_is_all_transformers, (form, *helpers)))


def _is_all_transformers(function: Any) -> bool:
    """With its wrappers."""
    is_own = isinstance(function, FunctionType) and _is(function, "transformers", function.__code__.co_name)
    return is_own and (not hasattr(function, "__wrapped__") or _is_all_transformers(function.__wrapped__))


def moves_saved_tensors_to_host(hooks: tuple[Any, Any]) -> bool:
    """The saved-tensor hooks of torch's `save_on_cpu`, and those of TRL's activation offloading."""
    return _is(hooks[0], "torch", "pack_to_cpu") or _is(hooks[0], "trl", "pack_tensor")


def only_pauses_offloading(hook: Any) -> bool:
    """The two hooks with which TRL's activation offloading leaves a model's head out. They read no argument."""
    return _is(hook, "trl", "<lambda>") and hook.__code__.co_freevars == ("noop_ctx",)


def is_offloaded_checkpoint(function: Any) -> bool:
    """transformers' own, which is torch's checkpoint under `save_on_cpu`."""
    is_known = _is(function, "transformers", "checkpoint_func")
    return is_known and function.__code__.co_names == ("save_on_cpu", "checkpoint")


def asks_for_trls_head(keywords: dict[str, Any]) -> bool:
    return keywords.get("fused_lm_head") is True


def scores_labelled_rows(module: nn.Module, keywords: dict[str, Any]) -> bool:
    """Whether this call goes to TRL's own head, which reads the hidden states only where a label is predicted."""
    forward: Any = vars(module).get("forward")
    while forward is not None:
        forward = getattr(forward, "__func__", forward)
        if _is(forward, "trl", "_fused_forward"):
            return asks_for_trls_head(keywords)
        if _is(forward, "trl", "_chunked_ce_forward"):
            return True
        forward = getattr(forward, "__wrapped__", None)
    return False


def is_trls_divergence(function: object) -> bool:
    """The loss of TRL's distillation, which reads the hidden states only under its mask."""
    return _is(function, "trl", "_chunked_divergence_loss")


def is_pooled_loss(function: object) -> bool:
    """transformers' loss for a sequence classifier, which is given every position's scores and ignores them."""
    return _is(function, "transformers", "ForSequenceClassificationLoss")


def recorded_kind(hook: Any) -> str | None:
    """Once any call has asked for further outputs, transformers leaves a hook for each kind on the modules."""
    if not _is(hook, "transformers", "output_capturing_hook") or "_active_collector" not in hook.__globals__:
        return None
    names = hook.__code__.co_freevars
    return hook.__closure__[names.index("key")].cell_contents if "key" in names else None


def has_cache(arguments: Iterable[Any]) -> bool:
    return any(is_cache(type(value)) for value in arguments)


def is_harmless(hook: Any, unseen: Collection[str] = ()) -> bool:
    """Whether this hook shows nobody a value, and changes none."""
    return is_idle(hook, unseen) or only_asks_for_gradients(hook)


def is_idle(hook: Any, unseen: Collection[str] = ()) -> bool:
    """Whether it records a kind of output that the running call has not asked for, or that stays `unseen`."""
    kind = recorded_kind(hook)
    return kind is not None and (kind in unseen or kind not in (hook.__globals__["_active_collector"].get() or ()))


def router_hooks(module: nn.Module) -> list[Any]:
    """Those that record its router's logits in the running call."""
    hooks = module._forward_hooks.values()
    return [hook for hook in hooks if recorded_kind(hook) == ROUTER_LOGITS and not is_idle(hook)]


def recorded_items(module: nn.Module) -> list[int]:
    """For each of those hooks, the item that it takes from a tuple of results."""
    return [inspect.getclosurevars(hook).nonlocals["index"] for hook in router_hooks(module)]


def only_asks_for_gradients(hook: Any) -> bool:
    """The hook that transformers and PEFT put on embeddings, so that a reentrant checkpoint has a gradient."""
    return _is(hook, "transformers", "make_inputs_require_grads") or _is(hook, "peft", "make_inputs_require_grad")


def checkpoint_behind(function: Any) -> Any:
    """For LLaMA-Factory's wrapper, which only spares frozen blocks their checkpoint, the function that it calls."""
    if not _is(function, "llamafactory", "custom_gradient_checkpointing_func"):
        return None
    return inspect.getclosurevars(function).nonlocals.get("gradient_checkpointing_func")


def only_moves_its_input(function: Any) -> bool:
    """ms-swift's forward for an adapter's layers. It moves their input to their device, and calls `forward_origin`."""
    names = {"hasattr", "weight", "weight0", "device", "to", "forward_origin"}
    return _is(function, "swift", "keep_device_forward") and names.issuperset(function.__code__.co_names)


def checkpoints_in_call(kind: type) -> bool:
    """Some releases of transformers checkpoint in a block's `__call__`, and later ones around its forward."""
    return _is(kind.__call__, "transformers", "__call__") and hasattr(kind, "gradient_checkpointing")
