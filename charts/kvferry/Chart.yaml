apiVersion: v2
name: kvferry
description: The kvferry operator, which serves language models with prefill and decode in separate pods
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
