/*M!999999\- enable the sandbox mode */ 
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `admin_sessions` (
  `digest` varchar(64) NOT NULL,
  `token` varchar(16) NOT NULL,
  `expires_at` double NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `alembic_version` (
  `version_num` varchar(32) NOT NULL,
  PRIMARY KEY (`version_num`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `alembic_version` VALUES ('0003');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `blocks` (
  `network` varchar(64) NOT NULL,
  `ends_at` double DEFAULT NULL,
  `created_at` double NOT NULL,
  PRIMARY KEY (`network`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `blocks` VALUES ('2001:db8::/64',32472144000,1798688070.054041);
INSERT INTO `blocks` VALUES ('203.0.113.0/24',NULL,1798688068.5440896);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `daily_usage` (
  `token` varchar(16) NOT NULL,
  `day` varchar(10) NOT NULL,
  `model` varchar(255) NOT NULL,
  `requests` bigint(20) NOT NULL,
  `prompt_tokens` bigint(20) NOT NULL,
  `response_tokens` bigint(20) NOT NULL,
  PRIMARY KEY (`token`,`day`,`model`),
  KEY `ix_daily_usage_day` (`day`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `daily_usage` VALUES ('','2026-12-31','test-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('2b385efce387','2026-12-31','test-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('39ff62b53634','2026-12-31','lent-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('39ff62b53634','2026-12-31','paid-model',2,20,10);
INSERT INTO `daily_usage` VALUES ('8b5971be45a0','2026-12-31','test-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('98518c3da0ba','2026-12-31','test-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('db33004f0851','2026-12-31','test-model',2,20,10);
INSERT INTO `daily_usage` VALUES ('ee151091157f','2026-12-31','test-model',1,10,5);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `drained_backends` (
  `backend` varchar(700) NOT NULL,
  PRIMARY KEY (`backend`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `drained_backends` VALUES ('spare');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `erasures` (
  `token` varchar(16) NOT NULL,
  `erased_at` double NOT NULL,
  PRIMARY KEY (`token`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `erasures` VALUES ('8b5971be45a0',1798688082.34997);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `hourly_load` (
  `hour` bigint(20) NOT NULL,
  `requests` bigint(20) NOT NULL,
  `response_tokens` bigint(20) NOT NULL,
  PRIMARY KEY (`hour`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `hourly_load` VALUES (1798686000,10,50);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `invites` (
  `digest` varchar(64) NOT NULL,
  `tier` varchar(64) DEFAULT NULL,
  `max_uses` int(11) NOT NULL,
  `uses` int(11) NOT NULL,
  `expires_at` double DEFAULT NULL,
  `revoked` tinyint(1) NOT NULL,
  `created_at` double NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `invites` VALUES ('0ebfa621d2f1da7e5d618cc6febf1a41e153e803e7f10c1bdc7be237624cbfce','member',1,1,32472144000,0,1798688058.2540894);
INSERT INTO `invites` VALUES ('907c7caa20d3eea1c5ae2e09fef20c948bc6194f03d09a30b51bf15064000ee1','member',1,0,32472144000,0,1798688063.4743705);
INSERT INTO `invites` VALUES ('9809d8a8135206ea6626e9c4031b2004acd510888e5b76e09cf711f72632ad3c','member',1,0,32472144000,1,1798688066.4566014);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `overflow_days` (
  `backend` varchar(255) NOT NULL,
  `day` varchar(10) NOT NULL,
  `tokens` bigint(20) NOT NULL,
  PRIMARY KEY (`backend`,`day`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `overflow_days` VALUES ('paid','2026-12-31',30);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `prompts` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `request_id` varchar(32) NOT NULL,
  `timestamp` double NOT NULL,
  `ip` varchar(64) NOT NULL,
  `token` varchar(16) DEFAULT NULL,
  `api` varchar(32) NOT NULL,
  `model` varchar(255) NOT NULL,
  `outcome` varchar(16) NOT NULL,
  `is_error` tinyint(1) NOT NULL,
  `status` int(11) NOT NULL,
  `backend_response_code` int(11) DEFAULT NULL,
  `charged` tinyint(1) NOT NULL,
  `prompt_tokens` int(11) NOT NULL,
  `response_tokens` int(11) NOT NULL,
  `queue_time` double DEFAULT NULL,
  `first_token_time` double DEFAULT NULL,
  `gen_time` double DEFAULT NULL,
  `backend_url` text DEFAULT NULL,
  `request_url` text DEFAULT NULL,
  `error` text DEFAULT NULL,
  `headers` longtext DEFAULT NULL,
  `parameters` longtext DEFAULT NULL,
  `prompt` longtext DEFAULT NULL,
  `response` longtext DEFAULT NULL,
  `end_user` varchar(64) DEFAULT NULL,
  PRIMARY KEY (`id`),
  UNIQUE KEY `request_id` (`request_id`),
  KEY `ix_prompts_model` (`model`,`timestamp`),
  KEY `ix_prompts_outcome` (`outcome`,`timestamp`),
  KEY `ix_prompts_token` (`token`,`timestamp`),
  KEY `ix_prompts_ip` (`ip`,`timestamp`),
  KEY `ix_prompts_timestamp` (`timestamp`)
) ENGINE=InnoDB AUTO_INCREMENT=16 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `prompts` VALUES (1,'0663e5b3913f1186bdc1ab5c2b21',1798688071.5650997,'192.0.2.1','db33004f0851','kobold','test-model','served',0,200,200,1,10,5,0.07551767600000403,0.0051921200000606405,0.0056285800000068775,'http://127.0.0.1:21004','/api/v1/generate',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','Request 0: Zoë\'s \"llama\" 🦙;\n\\ 100%','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (2,'0663e5b392ded47a7028e353a162',1798688071.671528,'192.0.2.1','ee151091157f','openai-chat','test-model','served',0,200,200,1,10,5,0.018439458000102604,0.005105541000034464,0.00545087600005445,'http://127.0.0.1:21004','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 1: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (3,'0663e5b393d35ea967c41b39deec',1798688071.7342975,'192.0.2.1','98518c3da0ba','openai-completions','test-model','served',0,200,200,1,10,5,0.0027509410000448042,0.011798949000080938,0.012168489000032423,'http://127.0.0.1:21004','/openai/v1/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','Request 2: Zoë\'s \"llama\" 🦙;\n\\ 100%','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (4,'0663e5b3949e344bae6601081640',1798688071.7860577,'192.0.2.1',NULL,'ooba-websocket','test-model','served',0,200,200,1,10,5,0.0067305930000429726,0.0032655580000664486,0.0035895310001023972,'http://127.0.0.1:21004','/api/v1/stream',NULL,'{\"host\":\"127.0.0.1:21005\",\"upgrade\":\"websocket\",\"connection\":\"Upgrade\",\"sec-websocket-version\":\"13\",\"sec-websocket-extensions\":\"permessage-deflate; client_max_window_bits\",\"x-forwarded-for\":\"192.0.2.1\",\"user-agent\":\"Python/3.11 websockets/17.4\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','Request 3: Zoë\'s \"llama\" 🦙;\n\\ 100%','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (5,'0663e5b39544fd5cd106f607c65c',1798688071.8287487,'192.0.2.1','2920cd43e623','openai-chat','','refused',1,401,NULL,0,0,0,NULL,NULL,NULL,NULL,'/openai/v1/chat/completions','expired_api_key: This API key has expired.','{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1}','[{\"role\":\"user\",\"content\":\"Request 4: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]',NULL,NULL);
INSERT INTO `prompts` VALUES (6,'0663e5b3956a9f412e8c0961ad54',1798688071.8383818,'192.0.2.1','af699ecaef77','openai-chat','test-model','refused',1,400,400,0,0,0,0.001956847999963429,NULL,0.004886575000000448,'http://127.0.0.1:21004','/openai/v1/chat/completions','invalid_request: The engine refused the request: The engine failed.','{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1}','[{\"role\":\"user\",\"content\":\"Request 5: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]',NULL,NULL);
INSERT INTO `prompts` VALUES (7,'0663e5b3b5adca8fee4305796bd5',1798688073.9527354,'192.0.2.1','39ff62b53634','openai-chat','paid-model','served',0,200,200,1,10,5,0.038120927000022675,0.003992842000002383,0.028527005000000827,'http://127.0.0.1:21004','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\",\"x-user\":\"ann\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 6: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%','ann');
INSERT INTO `prompts` VALUES (8,'0663e5b3b7b8b023987c8991c5e0',1798688074.086596,'192.0.2.1','39ff62b53634','openai-chat','paid-model','served',0,200,200,1,10,5,0.013351403000001483,0.0014022310000427751,0.03219325099996695,'http://127.0.0.1:21004','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 7: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (9,'0663e5b3ca2ced4949958850b79e',1798688075.2959962,'192.0.2.1','39ff62b53634','openai-chat','lent-model','served',0,200,200,1,10,5,0.009105714000043008,0.011839228999974694,0.012144484000032207,'lent:9d62f6e90ff0:52d91807','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 8: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Lent: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (10,'0663e5b3cbc17cfa20bbc929c541',1798688075.3995633,'192.0.2.1','2b385efce387','openai-chat','test-model','served',0,200,200,1,10,5,0.06381710299990573,0.004320881000012378,0.004603773000098954,'http://127.0.0.1:21004','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 9: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
INSERT INTO `prompts` VALUES (11,'0663e5b4195270495a77eec1a29f',1798688080.4829447,'','8b5971be45a0','openai-chat','test-model','served',0,200,200,1,10,5,0.0010546620000013718,0.01265338200005317,0.012943405000100938,'http://127.0.0.1:21004',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `prompts` VALUES (12,'0663e5b423968aa160df918da134',1798688081.1557405,'192.0.2.1','db33004f0851','openai-chat','test-model','served',0,200,200,1,10,5,0.009490316999972492,0.011202519999983451,0.011548235000077511,'http://127.0.0.1:21004','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:21005\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 11: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%',NULL);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `retired_keys` (
  `digest` varchar(64) NOT NULL,
  `key_id` varchar(16) NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `retired_keys` VALUES ('2b385efce38712db84173f15e09a1f34e8c34f5bd49b7f1fd612f2813ffa909b','2b385efce387');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `switches` (
  `name` varchar(32) NOT NULL,
  `value` text NOT NULL,
  PRIMARY KEY (`name`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `switches` VALUES ('last_join','1798688067.5016437');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `token_auth` (
  `token` varchar(700) NOT NULL,
  `priority` int(11) DEFAULT 9999,
  `name` varchar(255) DEFAULT NULL,
  `max_uses` bigint(20) DEFAULT NULL,
  `daily_tokens` bigint(20) DEFAULT NULL,
  `requests_per_minute` int(11) DEFAULT NULL,
  `simultaneous` int(11) DEFAULT NULL,
  `models` text DEFAULT NULL,
  `expires_at` double DEFAULT NULL,
  `moderated` tinyint(1) DEFAULT 1,
  `admin` tinyint(1) DEFAULT 0,
  `revoked` tinyint(1) DEFAULT 0,
  `created_at` double DEFAULT NULL,
  `tier` varchar(64) DEFAULT NULL,
  `priority_given` tinyint(1) DEFAULT NULL,
  `no_log` tinyint(1) DEFAULT NULL,
  `user_header` varchar(64) DEFAULT NULL,
  `key_id` varchar(16) DEFAULT NULL,
  `rotated_at` double DEFAULT NULL,
  `lender` tinyint(1) DEFAULT NULL,
  PRIMARY KEY (`token`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `token_auth` VALUES ('sha256:2920cd43e6238a8764c093572149a240d19a36ce0b561f7815393e441cc9b242',100,'expired',NULL,NULL,NULL,NULL,NULL,1577836800,1,0,0,1798688028.4958603,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:39ff62b53634acf2f059e818a05d174bdf1b03aac301b6b0d3392602f7eacc16',100,'member',NULL,NULL,40,NULL,NULL,NULL,1,0,0,1798688033.024408,'member',NULL,NULL,'X-User',NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:54a18add73c409fd734a9d352eff232a1167b5e9c50fe4a2e1b89c7fe6a6fbcd',100,'narrow',NULL,NULL,NULL,NULL,'other-model',NULL,1,0,0,1798688017.1072137,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:802c04fe28320387b1f8c6fe42efe6e5a072764b3e3e1cc96f060a3192d867dd',100,'rotated',9,NULL,NULL,NULL,NULL,NULL,1,0,0,1798688042.0395584,NULL,NULL,NULL,NULL,'2b385efce387',1798688077.9834425,NULL);
INSERT INTO `token_auth` VALUES ('sha256:8b5971be45a0c9b16cb045d5fde543c059556e7d5994d549c8ccef23cdc3c2db',100,'erased',NULL,NULL,NULL,NULL,NULL,NULL,1,0,0,1798688045.9557202,NULL,NULL,NULL,'X-User',NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:98518c3da0ba4e80c2a40de67d7e617e90f1022ba50b4894bdd29aca5d467176',100,'revoked',NULL,NULL,NULL,NULL,NULL,NULL,1,0,1,1798688022.8500214,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:9d62f6e90ff006464e69063c96a261f6106f0b7c1a7ee3c91dcfbd2981ce0bbd',100,'lender',NULL,NULL,NULL,NULL,'lent-model',NULL,1,0,0,1798688049.6334324,NULL,NULL,NULL,NULL,NULL,NULL,1);
INSERT INTO `token_auth` VALUES ('sha256:af699ecaef77ca12bc1ae6bc6115e102ffd5f46592a36a9975c741507b299552',0,'admin',NULL,NULL,NULL,NULL,NULL,NULL,0,1,0,1798688002.050834,NULL,1,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:db33004f0851b9445dde69cc05f3f35102701a5bfe128888432350911fc25ad9',7,'counted',4,NULL,50,2,NULL,32472144000,1,0,0,1798688006.9241145,NULL,1,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:dd4298a7a4faf74193c1c6b4a6b599ddc98515fe4f95508307e7a51cd06c23c3',100,'guest',NULL,NULL,NULL,NULL,NULL,NULL,1,0,0,1798688037.6541078,'guest',NULL,1,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:de44370f064c729a79ae1e783ffe6c0b765bb72a513acec6eeaa8d0d67b37259',100,'Zoë',NULL,NULL,NULL,NULL,NULL,NULL,1,0,0,1798688067.5342064,'member',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO `token_auth` VALUES ('sha256:ee151091157fd24f58babc101dd968a8f58a3829d67f2c2c2fc7b2186a0f1d27',100,'daily',NULL,45,NULL,NULL,NULL,NULL,1,0,0,1798688011.071543,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `usage_detail` (
  `day` varchar(10) NOT NULL,
  `token` varchar(16) NOT NULL,
  `address` varchar(64) NOT NULL,
  `model` varchar(255) NOT NULL,
  `backend` varchar(255) NOT NULL,
  `tier` varchar(64) NOT NULL,
  `end_user` varchar(64) NOT NULL,
  `requests` bigint(20) NOT NULL,
  `prompt_tokens` bigint(20) NOT NULL,
  `response_tokens` bigint(20) NOT NULL,
  PRIMARY KEY (`day`,`token`,`address`,`model`,`backend`,`tier`,`end_user`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `usage_detail` VALUES ('2026-12-31','','192.0.2.1','test-model','http://127.0.0.1:21004','anonymous','',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','2b385efce387','192.0.2.1','test-model','http://127.0.0.1:21004','','',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','39ff62b53634','192.0.2.1','lent-model','lent:9d62f6e90ff0:52d91807','member','',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','39ff62b53634','192.0.2.1','paid-model','paid','member','',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','39ff62b53634','192.0.2.1','paid-model','paid','member','ann',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','8b5971be45a0','','test-model','http://127.0.0.1:21004','','',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','98518c3da0ba','192.0.2.1','test-model','http://127.0.0.1:21004','','',1,10,5);
INSERT INTO `usage_detail` VALUES ('2026-12-31','db33004f0851','192.0.2.1','test-model','http://127.0.0.1:21004','','',2,20,10);
INSERT INTO `usage_detail` VALUES ('2026-12-31','ee151091157f','192.0.2.1','test-model','http://127.0.0.1:21004','','',1,10,5);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `visitors` (
  `client` varchar(64) NOT NULL,
  `last_seen` double NOT NULL,
  PRIMARY KEY (`client`),
  KEY `ix_visitors_last_seen` (`last_seen`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `visitors` VALUES ('ee151091157f',1798688071.671528);
INSERT INTO `visitors` VALUES ('98518c3da0ba',1798688071.7342975);
INSERT INTO `visitors` VALUES ('192.0.2.1',1798688071.7860577);
INSERT INTO `visitors` VALUES ('39ff62b53634',1798688075.2959962);
INSERT INTO `visitors` VALUES ('2b385efce387',1798688075.3995633);
INSERT INTO `visitors` VALUES ('8b5971be45a0',1798688080.4829447);
INSERT INTO `visitors` VALUES ('db33004f0851',1798688081.1557405);
