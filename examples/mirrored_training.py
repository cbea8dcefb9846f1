"""Fits a line with MultiWorkerMirroredStrategy. Only all workers' data together gives slope 3."""

import sys

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
replicas = strategy.num_replicas_in_sync
with strategy.scope():
    slope = tf.Variable(0.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)


def step():
    context = tf.distribute.get_replica_context()
    own_slope = 3 + tf.cast(context.replica_id_in_sync_group, tf.float32) - (replicas - 1) / 2
    with tf.GradientTape() as tape:
        loss = (slope - own_slope) ** 2
    slope.assign_sub(0.25 * context.all_reduce("MEAN", tape.gradient(loss, slope)))


train = tf.function(lambda: strategy.run(step))
for _ in range(20):
    train()

print(f"worker {strategy.cluster_resolver.task_id}, {replicas} replicas: slope {slope.numpy():.2f}")
if abs(slope.numpy() - 3) > 0.01:
    sys.exit("wrong slope")
