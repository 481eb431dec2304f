"""One table of `jax.jit`'s behaviours, run against it and against `offload_opt.jit`."""

import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offload_opt

BEHAVIOURS = []


def behaviour(fn):
    BEHAVIOURS.append(fn)
    return fn


def scale(x, factor=2.0):
    """Multiplies."""
    return x * factor


def raised(fn, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        fn(*args, **kwargs)
    return caught.type.__name__


@dataclasses.dataclass(unsafe_hash=True)
class Settings:
    rate: float


@behaviour
def static_argument_changed_in_place(jit):
    settings = Settings(1.0)
    step = jit(lambda x, s, t: x * s.rate + t[0].rate, static_argnames=("s", "t"))
    return [step(1.0, settings, t=(settings,)) for settings.rate in (1.0, 5.0, 1.0)]


@behaviour
def static_arguments_of_equal_value(jit):
    step = jit(lambda s: jnp.asarray(s), static_argnums=-1)
    return [step(s).dtype.name for s in (1, 1.0, True)]


@behaviour
def unhashable_static_argument(jit):
    return raised(jit(scale, static_argnums=1), 1.0, [2.0])


@behaviour
def argument_that_is_no_array(jit):
    return raised(jit(scale), "text")


@behaviour
def disable_jit(jit):
    step = jit(lambda x: 1.0 if isinstance(x, jax.core.Tracer) else 2.0)
    first = step(jnp.ones(()))
    with jax.disable_jit():
        return first, step(jnp.ones(()))


@behaviour
def checking_leaks(jit):
    leaked = []
    with jax.checking_leaks():
        return jit(scale)(1.0), raised(jit(leaked.append), 1.0)


@behaviour
def copies(jit):
    step = jit(scale, static_argnums=1)
    step(1.0, 3)
    made = (cloudpickle.loads(cloudpickle.dumps(step)), copy.copy(step), copy.deepcopy(step))
    return [f(1.0, 3) for f in made]


@behaviour
def methods(jit):
    class Model:
        @functools.partial(jit, static_argnums=0)
        def double(self, x):
            return 2 * x

    model = Model()
    return model.double(1.0), model.double.lower(model, 1.0).compile()(2.0), model.double.__name__


@behaviour
def looks_like_its_function(jit):
    step = jit(scale)
    return step.__name__, step.__doc__, str(inspect.signature(step)), step.__wrapped__ is scale


@behaviour
def caches(jit):
    factor = [1.0]
    step, seen = jit(lambda x: x * factor[0]), []
    for clear in (lambda: None, lambda: None, step.clear_cache, jax.clear_caches):
        clear()
        factor[0] += 1
        seen.append(step(1.0))
    return seen


@behaviour
def frees_what_it_closes_over(jit):
    settings = Settings(2.0)
    watched = weakref.ref(settings)
    jit(functools.partial(lambda s, x: s.rate * x, settings))(1.0)
    del settings
    gc.collect()
    return watched() is None


@behaviour
def transformations(jit):
    step = jit(lambda x: jnp.sin(x) ** 2)
    batched = jax.vmap(step)(jnp.arange(2.0)).tolist()
    return jax.grad(step)(1.0), batched, jax.jit(step)(1.0), str(jax.eval_shape(step, 1.0))


@behaviour
def closes_over_a_tracer(jit):
    return jax.grad(lambda y: jit(lambda x: x * y)(3.0))(1.0)


@behaviour
def types_of_results(jit):
    results = jit(lambda *xs: xs)(1, 1.0, np.float16(1), np.ones(2, np.int8), None, {})
    return jax.tree.map(lambda x: str(jax.typeof(x)), results)


@behaviour
def settings_that_change_the_trace(jit):
    step = jit(lambda: jnp.ones(()))
    first = step().dtype.name
    with jax.enable_x64():
        return first, step().dtype.name


@behaviour
def debug_nans(jit):
    with jax.debug_nans(True):
        return raised(jit(jnp.log), -1.0)


@behaviour
def donation(jit):
    x, step = jax.device_put(jnp.ones(4), jax.devices()[0]), jit(scale, donate_argnames="x")
    return step(x).tolist(), x.is_deleted(), raised(step, x)


@behaviour
def stages(jit):
    traced = jit(scale, static_argnames="factor").trace(jnp.ones(2), factor=3)
    compiled = traced.lower().compile()
    return traced.out_info.shape, compiled(jnp.ones(2)).tolist(), raised(compiled, jnp.ones(3))


@behaviour
def ordered_effects(jit):
    seen = []

    def step(x):
        for n in range(3):
            jax.debug.callback(lambda x: seen.append(float(x)), x + n, ordered=True)

    jit(step)(1.0)
    jax.effects_barrier()
    return seen


@behaviour
def mutable_arrays(jit):
    def step(ref):
        ref[...] += 1

    ref, jitted = jax.new_ref(jnp.zeros(())), jit(step)
    jitted(ref), jitted(ref)
    return ref[...]


@pytest.mark.parametrize("use", BEHAVIOURS)
def test_it_does_what_jaxs_does(use):
    if use is static_argument_changed_in_place and jax.__version_info__ < (0, 11):
        pytest.skip("JAX 0.10 itself reuses the stale program")
    assert use(offload_opt.jit) == use(jax.jit)


@offload_opt.jit
def decorated(x):
    return x + 1


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
